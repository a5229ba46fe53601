from tiltyard.cli import main

main()
