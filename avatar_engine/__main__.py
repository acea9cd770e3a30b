from avatar_engine.cli.main import main

main()
