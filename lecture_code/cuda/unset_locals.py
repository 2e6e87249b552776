"""Makes a local variable that may be read before it is set start as junk, which the runtime then follows.

g++ names most of the suspects, and many are innocent. So suspicion decides nothing: `runtime/junk.h` finds out whether
the junk reaches a result.
"""

import re

_DECLARED = re.compile(r"^(.+?):(\d+):\d+: note: '(\w+)[^']*' (?:was )?declared here", re.MULTILINE)
_LINE_MARK = re.compile(r'\s*#line (\d+) "(.*)"')
_INDICES = r"(?:\s*\[[^\]\n]*\])"
_NOT_LOCAL = re.compile(r"\b(__shared__|__device__|__constant__|static|extern|struct)\b")


def with_junk(program: str, warnings: str) -> str:
    """`float sum;` becomes `float sum, *junk = standin::leave_unset(sum);`, which may stand wherever that may."""
    named = {(file, int(number), name) for file, number, name in _DECLARED.findall(warnings)}
    # g++ loses sight of an array in loops. One that is added to and never assigned is a suspect too.
    added_to = set(re.findall(rf"(?<![\w.>])(\w+){_INDICES}+\s*[-+*]=", program))
    sums = added_to - set(re.findall(rf"(\w+){_INDICES}+\s*=(?!=)", program))
    lines, file, number = program.split("\n"), "", 0
    for place, line in enumerate(lines):
        if mark := _LINE_MARK.match(line):
            file, number = mark[2], int(mark[1])
            continue
        # A name's first mention that follows a type or a comma, and has no value.
        patterns = {
            name: rf"(?<=[\w>*,])\s*\b{name}\b{_INDICES}*" for *at, name in named if at == [file, number]
        }
        if not _NOT_LOCAL.search(line):
            patterns |= {
                name: rf"(?:^|[;{{])\s*(?!return|else)\w[\w \[\],]*[ ,]{name}{_INDICES}+" for name in sums
            }
        for name, pattern in sorted(patterns.items()):
            # Outside a function `({ })` does not compile, so a struct never gains a member.
            junk = f', *{name}_as_junk = ({{ standin::leave_unset({name}, "{name}"); }})'
            lines[place] = re.sub(rf"{pattern}(?=\s*[,;])", rf"\g<0>{junk}", lines[place], count=1)
        number += 1
    return "\n".join(lines)
