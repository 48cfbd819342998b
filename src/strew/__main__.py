from strew.commands.main import main

main()
