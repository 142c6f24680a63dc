"""The source of a random `forward`: the patterns of `patch`, and all that might upset them.

In a template, `$NAME` is one of `CHOICES[NAME]`, and `$V` a recent variable. `$X` is one variable
throughout, and `$PART` a submodule of the pattern at hand. A step in braces may get a statement
of its own. `;` ends a statement.
"""

import re

HELPERS = """
def half_turn(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)
def rotate(x, cos, sin):
    return x * cos + half_turn(x) * sin
def swiglu(x):
    a, b = x.chunk(2, -1)
    return F.silu(a) * b
def unsigned_turn(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((b, a), dim=-1) * sin
def backward_turn(x, cos, sin):
    return x * cos - half_turn(x) * sin
def uneven_turn(x, cos, sin):
    return x * cos + torch.cat((-x[..., 4:], x[..., :4]), dim=-1) * sin
def rotate_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2).contiguous()
def attend(q, k, v):
    return F.scaled_dot_product_attention(heads(q), heads(k), heads(v))
def halve(*tensors):
    return [x.mul_(0.5) for x in tensors][0]
def negate_gradient(x):
    # Unless grad_fn is read first, PyTorch 2.11 crashes on a view that was changed in place.
    if x.grad_fn:
        x.register_hook(lambda grad: None if grad is None else -grad)
"""
# The same, but no helper writes in place.
HARMLESS_HELPERS = HELPERS.replace("x.mul_(0.5)", "x")
# x and y are tensors, and z is anything.
PARAMETERS = "x, y, z, labels"

PATTERNS = [
    # Gates and whole MLPs.
    "{$ACT({$LINEAR($X)})} * {$LINEAR($X)}",
    "$LINEAR($DROP({{$ACT($BRANCH)} * $OPERAND}))",
    "p = {$ACT($BRANCH)} * $BRANCH; q = $LINEAR(p); q - p.to(x.dtype)",
    "$OPERAND * {$ACT($TENSOR)}",
    "{$ACT($BRANCH)} * $TENSOR",
    "self.down($DROP({{$ACT({self.gate($X)})} * {self.up($X)}}))",
    "self.down({{self.up($X)} * {$ACT({self.gate($X)})}})",
    "p, q = $PACKED($X).chunk(2, -1); $LINEAR($DROP({{$ACT(p)} * q}))",
    "w = $PACKED($X); p, q = w.chunk(2, dim=-1); self.down({p * {$ACT(q)}})",
    "w = $PACKED($X); w = torch.chunk(w, 2, -1); {$ACT(w[0])} * w[1]",
    "swiglu($PACKED($X))",
    # A linear layer and its activation.
    "$ACT({$BIASED($TENSOR)})",
    "$BIASED($DROP({$ACT({$BIASED($TENSOR)})}))",
    # Residuals.
    "$NORM({$OPERAND + $OPERAND})",
    "p = $X + $BRANCH; p + {$LINEAR({$NORM(p)})}",
    "$X + {$LINEAR({$NORM($X)})}",
    # Scales and modulation.
    "$TENSOR + $DROP({$OPERAND * $BRANCH})",
    "$DROP({self.scale($BRANCH)}) + $OPERAND",
    "$NORM({$V + {$ROW * $BRANCH}})",
    "{$NORM($TENSOR)} * (1 + $OPERAND) + $OPERAND",
    "{self.layer_norm($X)} * ($ROW + 1) + $ROW",
    "w = {{$ROW * $BRANCH}.transpose(0, 1)} + $TENSOR.transpose(0, 1); w.transpose(0, 1)",
    "w = $V.permute(2, 0, 1) + {{$BRANCH * $ROW}.permute(2, 0, 1)}; w.permute(1, 2, 0)",
    # Branches on sizes.
    "p = $X + $BRANCH; $NORM(p if p.ndim == 3 else -p)",
    "p = F.pad($ACT($X), (0, 2)); p[..., 2:] if p.shape[-1] > 16 else $V",
    # Attention.
    "w = attend($BRANCH, $TENSOR, $BRANCH); $LINEAR({w.transpose(1, 2).flatten(2)})",
    # Casts.
    "(self.bare_norm($X.float()) * (1 + $ROW) + $OPERAND)$BACK",
    "($X.float() + {$BRANCH$WIDEN * $OPERAND})$BACK",
    "self.bare_norm($X.float())$BACK",
    # Projections of one input, and heads.
    "p = $LINEAR($X); q = $LINEAR($X); p * q - {$LINEAR($X)}.cos()",
    "p = self.a($X); q = self.b($X); g = self.gate($X); p * q - g.cos()",
    "w = $PACKED($X).unflatten(-1, (2, -1)).permute(2, 0, 1, 3); p, q = w.unbind(0); p * q",
    "rotate({self.norm($BRANCH)}, $ROW, $ROW)",
    "w = self.norm($BRANCH).transpose(0, 1); rotate(w, self.row, self.row).transpose(0, 1)",
    "rotate_halves($TENSOR, self.row[:8], self.row[8:])",
    # What saves its result and not its input, which is then written to.
    "p = $BRANCH * 2; q = {$SAVES_RESULT(p)} * $OPERAND; p += q; p",
    "p = $BRANCH * 2; p[..., :2] = $SAVES_RESULT(p[..., :2]) * $V[..., :2]; p",
]
# One step away from a pattern.
NEAR_MISSES = [
    # Gates and whole MLPs.
    "self.down({{$ACT({self.gate($X)})} $NOT_TIMES {self.up($X)}})",
    "self.down({{$ACT({self.gate($X)})} * {self.up($V)}})",
    "self.down({{$ACT({-self.gate($X)})} * {self.up($X)}} + $NUMBER)",
    "p = $ACT($BRANCH); $LINEAR({p * p})",
    "p, q = $PACKED($X).chunk(2, -1); $LINEAR({{$ACT(p)} * p}) + q",
    "p, q = torch.cat(($X, $V), 1).chunk(2, 1); {$ACT(p)} * q",
    "w = $PACKED($X); {$ACT(w[..., :16])} * w[..., 8:24]",
    "$X * torch.sigmoid(1.5 * $V)",
    # A linear layer and its activation.
    "$ACT({$BIASED($TENSOR)} * 2)",
    "p = $BIASED($TENSOR); {$ACT(p)} - p",
    # Residuals and norms.
    "$NORM({$OPERAND $NOT_PLUS $BRANCH})",
    "$NORM({torch.add($V, $BRANCH, alpha=2)})",
    "$NORM({$V + $BRANCH}.flip(-1))",
    "self.wide_norm({$V + $BRANCH})",
    "$X * torch.rsqrt($X.pow(2).mean(1, keepdim=True) + 0.01) * self.row",
    "$X * torch.rsqrt($X.pow(2).sum(-1, keepdim=True) + 0.01) * self.row",
    "$X / ($X.pow(2).mean(-1, keepdim=True).sqrt() + 0.01) * self.row",
    # Scales and modulation.
    "$TENSOR $NOT_PLUS {$ROW * $BRANCH}",
    "{self.bare_norm($X)} * (2 + $ROW) + $ROW",
    "{self.bare_norm($X)} * (1 - $ROW) - $ROW",
    "({self.bare_norm($X)} + $ROW) * (1 + $ROW)",
    # Casts.
    "self.bare_norm($X.float()).double()$BACK",
    "($X.float() + {$BRANCH * $ROW}).neg()$BACK",
    # Projections of one input, and heads.
    "p = self.a($X); $X = -$X; q = self.b($X); p * q",
    "w = $PACKED($X).unflatten(-1, (-1, 2)).permute(3, 0, 1, 2); p, q = w.unbind(0); p - q",
    "$NOT_ROPE({self.norm($BRANCH)}, $ROW, $ROW)",
    "rotate({self.layer_norm($BRANCH)}, $ROW, $ROW)",
    "rotate({self.norm($BRANCH)}.flip(-1), $ROW, $ROW)",
]
NESTED = [
    "self.child($X, $V, z, labels)[0]",
    "$NORM({$X + {self.child($X, $V, z, labels)[0]}})",
    "self.sequence($TENSOR)",
    "$X + {self.sequence({$NORM($X)})}",
    *["p = $X; for layer in self.layers:\n$IN_LOOP; $NORM(p)"] * 3,
]
# The forward of a layer in that loop. `log` is a call that `patch` cannot read.
LAYERS = [
    "x = x + self.log(self.a(self.norm(x)))\nreturn x + self.sequence(self.layer_norm(x))",
    "h = self.norm(x)\nx = x + self.b(self.log(h))\nh = self.layer_norm(x)\n"
    "return x + self.down(self.act(self.gate(h)) * self.up(h))",
    "h = self.norm(x)\nself.log(x)\nx = x + self.a(h)\nreturn x",
    "h = x + self.a(self.layer_norm(x))\nself.log(h)\nreturn h",
    "self.log(x)\nreturn x + self.row * self.a(self.layer_norm(x))",
    "x += self.a(self.log(self.norm(x * 1)))\nreturn x",
]
LOSS = "w = self.lm_head($X); w = w$CAP; $V * self.loss_function(w, labels, 23)"

CHOICES = {
    "ACT": [*["self.act"] * 4, "F.silu", "F.gelu", "F.relu", "torch.sigmoid", "self.in_place"],
    "BIASED": ["self.a", "self.b", "self.c"],
    "LINEAR": ["$BIASED", "$BIASED", "self.gate", "self.up", "self.down"],
    "PACKED": ["self.packed", "self.gate_up"],
    "NORM": ["self.norm", "self.layer_norm", "self.bare_norm"],
    "SAVES_RESULT": ["torch.sigmoid", "F.relu"],
    "NOT_TIMES": ["+", "-"],
    "NOT_PLUS": ["-", "*"],
    "NOT_ROPE": ["unsigned_turn", "backward_turn", "uneven_turn"],
    "IN_LOOP": [
        *["    p = layer(p)"] * 4,
        *("    p = self.log(layer(p))", "    self.log(p)\n    p = layer(p)"),
        *("    p = layer(p)\n    if $TEST: break", "    p = layer(p) + $V"),
    ],
    "DROP": ["", "", "self.drop", "self.same"],
    "WIDEN": ["", ".float()"],
    "BACK": [".type_as($X)", ".to($X.dtype)", ".to($X)"],
    # A statement that is there only for its effect may be read with more suspicion.
    "CALL": ["", "_ =", "_ ="],
    "RAW": [".data", ".detach()"],
    "CAP": [" * 0.5", ".tanh()", " / self.number"],
    "BRANCH": [*["{$LINEAR($TENSOR)}"] * 4, "{self.same($V)}"],
    "ROW": ["self.row", "self.row", "$V[:, :1]", "$V"],
    "TENSOR": [*["$V"] * 8, "self.log($V)", "halve($V)", "$V.contiguous()", "$KEPT", "{$V[:]}"],
    "KEPT": ["self.kept", "halve(self.kept)"],
    "OPERAND": [*["$TENSOR", "$BRANCH"] * 4, "$ROW", "$ROW", "z", "z", "$NUMBER"],
    "NUMBER": ["2", "0.5", "self.number", "len(x)", "$V.mean()"],
    "TEST": ["x.ndim == 3", "x.ndim == 3", "self.training", "z is not None", "self.log(True)"],
}

ALIASES = [
    *("h = $V", "$V = $V", "$V = -$V", "h = $V[:]", "h = $V.detach()", "x, y = y, x", "h = g = $V"),
    *("self.kept = $V", "(h := $V)", "self.log([$V for _ in 'a'])", "self.log((lambda: $V)())"),
    *("h = $V.to($V.dtype)", "h = $LINEAR($V)", "h = $NORM($V)"),
]
EDITS = [
    *("$V.mul_(0.5)", "$V += 1", "$V *= $V.detach().cos()", "$V[0] = 0.5", "h = halve($V)"),
    *("$CALL halve(self.kept)", "h = self.in_place($V)", "$CALL halve($V$RAW)"),
]
NEW_HOOKS = ["$CALL self.watch($PART)"]
CHANGES_OF_THE_MODULE = [
    *("$CALL halve($PART.weight$RAW, $PART.weight$RAW)", *NEW_HOOKS) * 3,
    *("$CALL halve(self.row$RAW)", "self.b.weight = nn.Parameter(-self.b.weight)"),
    *("self.norm.eps = 0.5", "self.drop.p = 0.5", "self.act = self.other_act", "self.number += 1"),
    *("self.a, self.b = self.b, self.a", "self.up = self.gate", "self.norm = self.layer_norm"),
]
EFFECTS = [
    *("$CALL self.log($V)", "$CALL self.log($V.dtype)", "$CALL negate_gradient($V)"),
    *("$CALL self.log($V.to(x.dtype))", "h = $V + torch.rand(16)", "h = $V * z"),
    *("if z is None: return $V,", "assert z is not None"),
]

# The line before some statements, and the lines after them.
BLOCKS = [
    ("if $TEST:",),
    ("if $TEST:", "else:", "    h = $V"),
    ("if not $TEST:", "else:", "    $V = -$V"),
    ("for _ in range(2):",),
    ("for _ in range(2):", "    if $TEST: break"),
    ("with torch.no_grad():",),
    ("try:", "except (TypeError, AssertionError):", "    self.log($V)"),
    ("try:", "finally:", "    self.log(0)"),
]
_WEIGHTED = r"self\.(?:[abc]|gate|up|down|packed|gate_up|lm_head|norm|layer_norm|scale)\b"


class _Writer:
    def __init__(self, dice, changes):
        self.dice, self.changes, self.statements = dice, changes, []
        self.variables, self.parts = ["y", "x"], ["self.a"]
        self.spread = dice.choice([0.1, 0.6, 0.9])
        self.unrest = dice.choice([0.0, 0.25, 0.5])

    def variable(self):
        return self.dice.choice(self.variables[-3:] if self.dice.chance(0.6) else self.variables)

    def expand(self, template, x=None):
        x = x or self.variable()

        def choose(match):
            own = {"X": [x], "V": [self.variable()], "PART": self.parts}
            return self.expand(self.dice.choice((CHOICES | own)[match[1]]), x)

        return re.sub(r"\$([A-Z_]+)", choose, template)

    def write(self, statement):
        self.statements.append(statement)
        # w has another shape.
        if targets := re.match(r"([\w, ]+ = )+", statement):
            self.variables += re.findall(r"\b[ghpqt]\d*\b", targets[0])
        if self.dice.chance(self.unrest):
            kind = self.dice.choice([ALIASES, EDITS, self.changes, EFFECTS])
            self.write(self.expand(self.dice.choice(kind)).strip())

    def assign(self, value):
        name = self.variable() if self.dice.chance(0.25) else f"t{len(self.statements)}"
        self.write(f"{name} = {value}")
        return name

    def spread_out(self, text):
        while step := re.search(r"\{([^{}]*)\}", text):
            value = self.assign(step[1]) if self.dice.chance(self.spread) else f"({step[1]})"
            text = text[: step.start()] + value + text[step.end() :]
        return text

    def pattern(self, template):
        text = self.expand(template)
        self.parts = re.findall(_WEIGHTED, text) or self.parts
        *statements, value = text.split("; ")
        for statement in statements:
            self.write(self.spread_out(statement))
        return self.assign(self.spread_out(value))

    def enclose(self):
        """A block's ends fall anywhere, also between the steps of a pattern."""
        first = self.dice.randrange(len(self.statements))
        span = slice(first, first + self.dice.randint(1, 5))
        head, *tail = map(self.expand, self.dice.choice(BLOCKS))
        inside = ["    " + line.replace("\n", "\n    ") for line in self.statements[span]]
        self.statements[span] = ["\n".join([head, *inside, *tail])]


def random_body(dice, kinds, changes):
    """`kinds` holds lists of patterns, each as likely as the next."""
    writer = _Writer(dice, changes)
    count = dice.randint(1, 3)
    results = [writer.pattern(dice.choice(dice.choice(kinds))) for _ in range(count)]
    results += [writer.variable()] * dice.chance(0.3)
    for _ in range(dice.choice([0, 0, 1, 2])):
        writer.enclose()
    return "\n".join([*writer.statements, f"return {', '.join(results)},"])
