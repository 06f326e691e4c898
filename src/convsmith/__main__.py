from convsmith.cli.app import main

main()
