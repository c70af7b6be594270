from bese.cli.main import main

main()
