from batchwire_server.cli import main

main()
