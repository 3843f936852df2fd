from hpctensor.cli import main

main()
