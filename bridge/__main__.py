from bridge.cli.main import run_as_process

raise SystemExit(run_as_process())
