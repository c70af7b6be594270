"""This package makes tables, curves and samples. Each module stands alone; read comparison.py first."""
