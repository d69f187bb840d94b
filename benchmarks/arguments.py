"""The options that both commands take."""

from pathlib import Path


def parse(parser, argv):
    parser.add_argument("--repeat", type=int, metavar="N", help="timed passes (default 3)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks, but no figures")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_intermixed_args(argv)
    if options.repeat is None:
        options.repeat = 1 if options.quick else 3
    if options.repeat < 1:
        parser.error("--repeat must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    if options.quick:
        print("Quick run: outputs are checked, but the sizes are too small to judge any speed.")
    return options
