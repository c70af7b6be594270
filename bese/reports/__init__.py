"""Tables, curves and samples for people to read. Each module stands alone; read comparison.py first."""
