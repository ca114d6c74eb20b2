from farcall_cli.main import main

main()
