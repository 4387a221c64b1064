"""`python -m treadle.launch_server FLAGS` is SGLang's spelling of `treadle serve FLAGS`."""

import sys

from treadle.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    sys.exit(main())
