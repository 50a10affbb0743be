from beamfed.cli.main import main

main()
