import click

from bese.extras import require


@click.command("train-gpt", add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(context: click.Context, flags: tuple[str, ...]) -> None:
    """Train a GPT on shards. The trainer reads its own flags, since a model file may add to them."""
    require("torch", extra="gpt")
    from bese.gpt.launch import main

    context.exit(main(flags, "bese train-gpt"))
