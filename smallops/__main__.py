from smallops.cli import main

raise SystemExit(main())
