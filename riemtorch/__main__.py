from riemtorch.cli import main

raise SystemExit(main())
