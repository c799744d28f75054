from frnn.cli import main

main()
