from rolloutd.cli import main

main()
