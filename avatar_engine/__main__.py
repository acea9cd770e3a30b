from avatar_engine.cli.app import main

main()
