"""A minified program must do what the original does."""

import ast
import contextlib
import io
import random
import re

import pytest

from bese.bundler.minify import minify, write_program

PROGRAMS = {
    "closures": """
        def counter(start):
            total = start
            def add(amount, scale=start):
                nonlocal total
                total += amount * scale
                return total
            return add
        add = counter(2); add(3); print(add(1))
    """,
    "a local with the name of a global or a builtin": """
        size, a = 7, 8
        def outer(items):
            def inner(size): return size + a
            return [len for len in items], len(items), size, inner(1), (lambda size=size: size)()
        print(outer([1, 2]))
    """,
    "comprehensions": """
        def table(row, rows):
            pairs = {row: [cell for cell in row if (last := cell)] for row in rows}
            return pairs, last, row, [row for row in row]
        print(table("xy", ["ab", "cd"]))
    """,
    "keywords": """
        def area(width, height, *rest, depth=1, **others): return width * height * depth, rest, others
        print(area(2, height=3, **{"depth": 4, "colour": 5}))
    """,
    "functions that a library calls by keyword": """
        import collections, functools
        def setup(context): return context
        class Table(collections.UserDict):
            def lookup(self, wanted): return wanted
        def by_keyword(function, *name): return functools.partial(function, **{"".join(name): 1})()
        print(by_keyword(setup, "con", "text"), by_keyword(lambda inputs: inputs, "in", "puts"))
        print(by_keyword(getattr(Table(), "lookup"), "want", "ed"))
    """,
    "names bound by other statements": """
        def work(text):
            import json as parser, os.path
            try:
                parser.loads(text)
            except ValueError as error:
                del text
                return type(error).__name__, os.path.basename("a/b")
        def shape(value):
            match value:
                case [first, *others]: return first, others
        def store(value):
            global kept
            kept = value
        def spy(value): return locals()
        store(1); print(work("{"), shape([1, 2]), kept, spy(2))
    """,
    "classes": '''
        import dataclasses
        def make(default: int):
            class Inner:
                """Only a docstring."""
            class Holder:
                value = default
                def get(self, extra): return self.value + extra + default
            return Holder
        @dataclasses.dataclass
        class Point(make(1)):
            x: int = 3
            def get(self, extra: int) -> int: return super().get(extra) + self.x
        print(Point().get(2), dataclasses.fields(Point)[0].type)
    ''',
    "a decorator that reads the signature": """
        import inspect
        def jit(function): return str(inspect.signature(function))
        def build():
            @jit
            def kernel(pointer, BLOCK: int) -> None: pass
            return kernel
        print(build())
    """,
    "global names": """
        MAX_SIZE, step_count = 3, 0
        LIMIT = 5
        TOTAL = 0
        FOUND_BY_NAME = 6
        def half_of(number): return number / 2
        def add_up():
            global TOTAL
            TOTAL += half_of(MAX_SIZE)
        class Box:
            LIMIT = LIMIT + 1
            def half_of(self): return half_of(LIMIT)
        def for_model(): return 7
        add_up()
        exec("import os; print(for_model())")
        print(TOTAL, Box.LIMIT, Box().half_of(), globals()["FOUND_BY_NAME"], step_count)
    """,
    "strings": r'''
        def show(row, width):
            text = """two
            lines \\ 'é' \u2028"""
            nested = f"""{f"{row['k']!r:>{width}}"} {"it's"}"""
            return f"{{{row['k']}}}\n\"é\" \\ {width=} { {1: 2}[1] } {(lambda: 3)()}'", nested, text
        print(show({"k": "v"}, 6))
    ''',
}


def output_of(program):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(program, {"__name__": __name__})
    return printed.getvalue()


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_short_form_prints_the_same(name):
    program = re.sub(r"(?m)^ {8}", "", PROGRAMS[name])
    assert output_of(minify(program)) == output_of(program) != ""


def test_what_goes_and_what_stays():
    program = (
        '"""Doc."""\ndef scale(weights: list, by: float = 2) -> list:\n    # why\n    return weights * by\n'
    )
    assert minify(program + "scale([], by=3)") == "def scale(a, by=2):\n return a * by\nscale([], by=3)"
    assert minify("MAX_SIZE = 1\ndef get_size(): return MAX_SIZE") == "Ab = 1\ndef Aa():\n return Ab"


def test_any_text_in_an_f_string_comes_back():
    chance = random.Random(0)
    for _ in range(300):
        text = "".join(chance.choices("{}'\"\\\n\r\0 Né\u2028😀", k=chance.randrange(1, 9)))
        field = ast.FormattedValue(ast.Constant("x"), -1, None)
        written = write_program(ast.JoinedStr([ast.Constant(text), field, ast.Constant(text)]))
        assert eval(written) == f"{text}x{text}"
