from fedworth.cli import main

main()
