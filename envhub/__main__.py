from envhub.cli.app import main

raise SystemExit(main())
