"""Print the table of docs/analysis.md: a BPE of ours against GPT-2's, on ten sentences.

python scripts/analysis.py [TOKENIZER [GPT2_TOKENIZER_JSON]]
"""

import sys

from huggingface_hub import hf_hub_download

import bese
from bese.display import Table, visible
from bese.workflows.demo import EMBEDDED_CORPUS

VOCAB_SIZE = 8192
SENTENCES = [
    "The Congress must strengthen our economy.",
    "She walked her dog along the river at dusk.",
    "Mitochondria synthesize adenosine triphosphate.",
    "It cost $1,234.56 on 2024-03-15.",
    "def area(r):\n    return 3.14 * r ** 2",
    "See https://example.org/a?id=7 for more.",
    "lol that's sooo gooood 😂",
    "STOP SHOUTING, PLEASE!",
    "Die Straße führt über die Brücke.",
    "今日は天気がいいです。",
]


def show_tokens(tokenizer: bese.Tokenizer, text: str) -> str:
    return "·".join(visible(tokenizer.vocab[token]) for token in tokenizer.encode(text))


def main(ours_file: str = "", gpt2_file: str = "") -> None:
    ours = bese.load(ours_file) if ours_file else bese.train(EMBEDDED_CORPUS, VOCAB_SIZE)
    gpt2 = bese.load(gpt2_file or hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    rows = []
    for number, text in enumerate(SENTENCES, 1):
        row = [str(number)]
        for tokenizer in ours, gpt2:
            row += [str(len(tokenizer.encode(text))), show_tokens(tokenizer, text)]
        rows.append(row)
    print(Table(["", "tokens", "ours", "tokens", "GPT-2"], rows).to_markdown())
    totals = [sum(len(tokenizer.encode(text)) for text in SENTENCES) for tokenizer in (ours, gpt2)]
    print(f"\nIn all: {totals[0]} tokens against {totals[1]}, {totals[0] / totals[1] - 1:+.0%}.")
    print(f"Our ids for sentence 1, read by GPT-2: {gpt2.decode(ours.encode(SENTENCES[0]))!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
