from kvfabric.cli.main import main

main()
