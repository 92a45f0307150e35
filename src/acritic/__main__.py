from acritic.cli.main import main

main()
