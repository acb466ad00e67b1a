import shlex
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.shell.script import read_commands

AS_BASH = [
    'A=1; export B="$A x" C=\'$A\'; show $A $B "$B" $C ${A}0 pre"$B"post x${B}y',
    'show a \\\n  b\\\nc "d\\\ne" \'\' "" # not this\nshow f#g',
    'E=; show ${U:-a} ${E:-b} ${E-c} "${U:-d e}" ${U:-${E:-f}} ${U:="g"} $U ${U:+h} ${V:+i} $E "$E"',
    ': "${STEPS:=5}"; show $STEPS',
    "N=2; G=4; show $((N * G)) $(( ($N + 1) * ${G} / 5 )) $((N-G))",
    "F=a/b.c/d.tar.gz; show ${F##*/} ${F#*/} ${F%.*} ${F%%.*} ${F/b/X} ${F//./_} ${#F}",
    'A=(--x 1 # why\n "y z"\n); A+=(w); B=(); show "${A[@]}" ${A[@]} "${A[*]}" ${A[1]} ${#A[@]} "${B[@]}" end',
    'A="--x 1 \\\n --y 2"; A+=" --z"; show $A',
    'show "a\\"b\\\\c\\d\\$e" a\\ b $\'x\\ty\' "it\'s" \'"\'',
    "A=1; A=2 show $A; show $A",
    "show a > /dev/stdout 2>&1 b | cat\ncat > /dev/null <<'END'\nshow 'not this\nEND\nshow c",
    "show a `# why` \\\n b",
    'run() {\n local L=$1\n show "$L" $K "$@"\n}\nK=k\nrun 1 2\nfunction other { show o; }\nother',
    "C=\"show 'a b' c\"; eval $C",
    "if true; then A=1; show $A; fi; (show sub) && show next; exit 0\nshow never",
    "A=1; unset A; show ${A:-gone}",
]


def words(script, **variables):
    commands = read_commands(script, "run.sh", variables)
    return [command.words[1:] for command in commands if command.words[0].text == "show"]


def texts(script, **variables):
    return [[word.text for word in command] for command in words(script, **variables)]


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is absent")
@pytest.mark.parametrize("script", AS_BASH)
def test_words_are_those_of_bash(script):
    prelude = "show() { printf '%s\\0' \"$@\"; echo; }\n"
    printed = subprocess.run([shutil.which("bash"), "-c", prelude + script], capture_output=True, text=True, env={})
    expected = [line.split("\0")[:-1] for line in printed.stdout.splitlines()]
    assert expected
    assert texts(script) == expected


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4))
def test_quoted_text_stays_text(values):
    assert texts(f'A=({shlex.join(values)})\nshow {shlex.join(values)} "${{A[@]}}"') == [values * 2]


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*"$(){}[]'\"`\\\n ;&|<>#=:-+A1@", "if ", "fi", "for ", "eval ", "A=", "${A", "f()"])))
def test_any_text_is_read_or_refused(pieces):
    try:
        commands = read_commands("".join(pieces), "run.sh", {})
    except ReeltrainError as error:
        message = str(error)
    else:
        message = "run.sh" if all(command.words for command in commands) else ""
    assert message.startswith("run.sh")


def test_what_needs_a_shell_stays_as_typed(monkeypatch):
    monkeypatch.setenv("FROM_OUTSIDE", "secret")
    [command] = words("D=$(date '+%F %T'); show out/$D `pwd`/x $FROM_OUTSIDE $((D + 1)) $HOME/data")
    typed = ["out/$(date '+%F %T')", "`pwd`/x", "$FROM_OUTSIDE", "$((D + 1))"]
    assert [word.text for word in command] == [*typed, "~/data"]
    assert [word.known for word in command] == [False] * 4 + [True]
    assert "runs nothing" in command[0].doubts[0]
    assert "--variable FROM_OUTSIDE=" in command[2].doubts[0]


def test_given_variables_outrank_the_script():
    assert texts("N=$(nproc); show $N $1 ${2:-b}", **{"N": "8", "1": "a"}) == [["8", "a", "b"]]


@pytest.mark.parametrize(
    "script",
    [
        'if [ -z "$A" ]; then A=1; fi; show $A',
        "if x; then\n A=1\nelif y; then\n A=2\nelse\n A=3\nfi\nshow $A",
        'A=1; [[ $B == x ]] && A=2; show "$A"',
        "A=1\nwhile [ $# -gt 0 ]; do\n case $1 in\n --a) A=$2;;\n *) exit 1;;\n esac\ndone\nshow $A",
        "for A in 1 2; do show $A; done",
    ],
)
def test_a_value_that_depends_on_a_condition_is_the_first_and_is_doubted(script):
    [[word]] = words(script)
    assert word.text == "1"
    assert "first value" in word.doubts[0]


def test_each_branch_has_its_own_values():
    assert texts("A=0; if x; then A=1; show $A; else A=2; show $A; fi") == [["1"], ["2"]]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("a\nb \\\n 'c\n", "line 3: the ' is never closed"),
        ('a "b', 'line 1: the " is never closed'),
        ("A=(1 2", r"the \( is never closed"),
        ("A=xx\n" + "A=$A$A\n" * 40, "100,000 characters"),
        ("f() { f; }; f", "nested too deeply"),
    ],
)
def test_broken_scripts_are_refused(script, message):
    with pytest.raises(ReeltrainError, match=message):
        read_commands(script, "run.sh", {})
