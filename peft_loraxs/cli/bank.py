"""`loraxs bank`. Only `create` needs the base model."""

import argparse
import json
import sys
from contextlib import nullcontext

from ..bank import AdapterBank
from ..bank.maintenance import describe_bank, describe_entry, import_entry, join_banks
from ..checkpoint.base_check import allow_other_base
from .parsing import RedactingParser, parse_flags

# What each takes after the bank, and what it does.
_ACTIONS = {
    "create": ((), "Create an empty bank: BANK --model_name_or_path MODEL --task TASK [flags of `loraxs train`]."),
    "list": ((), "Print the names, one a line."),
    "show": (("name?",), "Describe the bank, or one entry, as JSON."),
    "delete": (("names+",), "Delete entries, all or none, with their revisions, keys, files and jobs."),
    "export": (("name", "directory"), "Write an entry as an ordinary adapter directory."),
    "import": (("name", "directory"), "Store an adapter directory under a name."),
    "join": (("others+",), "Add the entries of other banks of the same kind."),
    "backup": (("copy",), "Copy the bank to a new file or URL. Writers may continue meanwhile."),
    "history": (("name",), "Print an entry's revisions, oldest first."),
    "rollback": (("name", "revision?"), "Restore a revision as a new one. By default, the current one's parent."),
    "key create": (("name",), "Print a new API key that opens only this name."),
    "key list": ((), "Print each key's id and name."),
    "key revoke": (("key_id",), "Revoke a key."),
    "key copy": (("other",), "Give another bank the keys of the names that both have."),
    "class rename": (("name", "old", "new"), "Rename a class of an entry."),
    "class merge": (("name", "target", "sources+"), "Merge classes of an entry into another of its classes."),
    "class remove": (("name", "class"), "Remove a class of an entry."),
    "pooled share": ((), "Let new users start from the pooled adapter of a bank from version 0.3 or earlier."),
    "pooled remove": ((), "Erase the pooled adapter, and a shared head that was trained with it."),
}
_READING_ACTIONS = ("list", "show", "export", "backup", "history", "key list", "key copy")


def run_bank(arguments: list[str]) -> None:
    options, other_arguments = _build_parser().parse_known_args(arguments)
    if options.action == "create":
        from ..training import TrainOptions, create_bank  # imports Trainer

        flags = parse_flags(
            "bank create", ["--bank", options.bank, "--dataset", "", *other_arguments], create_bank, TrainOptions
        )
        create_bank(**{name: value for name, value in flags.items() if name != "dataset"})
        return
    options = _build_parser().parse_args(arguments)
    policy = allow_other_base() if getattr(options, "allow_other_base", False) else nullcontext()
    with AdapterBank.open(options.bank, read_only=options.action in _READING_ACTIONS) as bank, policy:
        try:
            _run_action(bank, options)
        except KeyError as error:
            kind = "key" if options.action == "key revoke" else "entry named"
            raise ValueError(f"{bank.path} has no {kind} {error}. Nothing was changed.") from None


def _build_parser() -> argparse.ArgumentParser:
    parser = RedactingParser("loraxs bank")
    groups = {"": parser.add_subparsers(required=True)}
    for name, summary in {
        "key": "Create, list, revoke and copy API keys.",
        "class": "Rename, merge or remove a classifier's classes.",
        "pooled": "Share or remove the pooled adapter.",
    }.items():
        groups[name] = groups[""].add_parser(name, help=summary).add_subparsers(required=True)
    for name, (positionals, summary) in _ACTIONS.items():
        group, _, verb = name.rpartition(" ")
        action = groups[group].add_parser(verb, help=summary, description=summary)
        action.set_defaults(action=name)
        action.add_argument("bank", help="The bank's file or postgresql:// URL.")
        for positional in positionals:
            count = positional[-1] if positional[-1] in "?+" else None
            kind = int if "revision" in positional else str
            action.add_argument(positional.rstrip("?+"), nargs=count, type=kind)
        if name == "key create":
            action.add_argument("--can_train", action="store_true", help="Let it create jobs for this name too.")
        if name in ("import", "join"):
            action.add_argument("--overwrite", action="store_true", help="Replace entries that have the same name.")
            action.add_argument("--allow_other_base", action="store_true", help="Accept a sibling of the base model.")
            action.add_argument(
                "--allow_similar_names", action="store_true", help="Accept a second spelling of a name."
            )
    return parser


def _edit_classes(bank: AdapterBank, options: argparse.Namespace) -> int:
    from ..training import merge_classes, remove_class, rename_class  # imports Trainer, which other actions need not

    if options.action == "class rename":
        return rename_class(bank, options.name, options.old, options.new)
    if options.action == "class merge":
        return merge_classes(bank, options.name, options.target, options.sources)
    return remove_class(bank, options.name, getattr(options, "class"))


def _run_action(bank: AdapterBank, options: argparse.Namespace) -> None:
    match options.action:
        case "list":  # a name that would not be one plain line is quoted
            sys.stdout.writelines(f"{x if x.isprintable() and x[:1] != '"' else json.dumps(x)}\n" for x in bank)
        case "show":
            print(
                json.dumps(
                    describe_bank(bank) if options.name is None else describe_entry(bank, options.name), indent=2
                )
            )
        case "delete":
            bank.delete_many(options.names)
        case "export":
            bank.export_adapter(options.name, options.directory)
        case "import":
            import_entry(bank, options.name, options.directory, options.overwrite, options.allow_similar_names)
        case "join":
            others = [AdapterBank.open(path, read_only=True) for path in options.others]
            join_banks(bank, others, options.overwrite, options.allow_similar_names)
        case "backup":
            bank.backup(options.copy)
        case "history":
            for revision in bank.list_revisions(options.name):
                print(json.dumps(revision.to_dict()))
        case "rollback":
            print(f"Restored as revision {bank.restore_revision(options.name, options.revision)}")
        case "key create":
            key = bank.create_key(options.name, options.can_train)
            print(f"The key's id is {key.split('_')[1]}. The key cannot be shown again.", file=sys.stderr)
            print(key)
        case "key list":
            for info in bank.list_keys():
                print(json.dumps(info.to_dict()))
        case "key revoke":
            bank.revoke_key(options.key_id)
        case "key copy":
            with AdapterBank.open(options.other) as other:
                print(f"Copied {bank.copy_keys(other):,} keys")
        case "class rename" | "class merge" | "class remove":
            print(f"Written as revision {_edit_classes(bank, options)}")
        case "pooled share":
            bank.share_pooled()
        case "pooled remove":
            bank.remove_pooled()
