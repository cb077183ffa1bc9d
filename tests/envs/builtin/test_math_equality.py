"""Which mathematical answers are equal, in every notation that a model may use."""

import json
import re

import pytest

from tests import needs
from tests.envs.helpers import play_all, row, scores
from tinsmith.envs.builtin.math.equality import equals_any
from tinsmith.envs.parsing.final_answer import final_answer

# A truth, the answers that equal it, and those that do not.
KINDS = {
    "tiny numbers": [
        (
            "1.6e-19",
            [r"1.6 \times 10^{-19}", "16E-20", "1.60 x 10^-19"],
            ["9.1e-31", "1.601e-19", "0", "-1.6e-19"],
        ),
        (
            r"1.6021 \times 10^{-19}",
            [r"1.6021\cdot10^{-19} \text{ C}"],
            [r"1.6022 \times 10^{-19}"],
        ),
        (r"\frac{1}{2^{70}}", ["2^{-70}", "4^{-35}"], [r"\frac{1}{2^{71}}", "0.0"]),
        (r"\frac{1}{2004!}", [r"\frac{2005}{2005!}"], [r"\frac{1}{2005!}"]),
        (r"1 - 2^{-100}", [r"\frac{2^{100}-1}{2^{100}}"], ["1 - 2^{-99}", "1"]),
        ("e^{-50}", [r"\frac{1}{e^{50}}"], ["e^{-60}"]),
        (r"3 \times 10^{-20} x", [r"\frac{3x}{10^{20}}"], [r"4 \times 10^{-20} x"]),
        (r"(1, 2^{-70}, 3)", ["(1, 4^{-35}, 3)"], ["(1, 2^{-71}, 3)"]),
        (r"2^{-70}, 2^{-80}", ["2^{-80}, 4^{-35}"], ["2^{-80}, 2^{-71}"]),
        (r"q = 2^{-70}", ["4^{-35}", "q = 4^{-35}"], ["2^{-71}", "q = 2^{-71}"]),
        (
            r"6.02 \times 10^{23}",
            [r"602 \times 10^{21}", "6.02e23", "6.02e+23"],
            [r"6.03 \times 10^{23}"],
        ),
        (r"0.0000001\%", [r"10^{-7}\%"], [r"0.0000002\%"]),
        ("0.1234567", ["0.12345670"], ["0.1234568"]),
        ("0.30000000000000004", ["0.3", "3/10"], ["0.31"]),
        (r"\frac{\sqrt{6}+\sqrt{2}}{4}", [r"\frac{\sqrt{2+\sqrt{3}}}{2}", "0.965926"], ["0.97"]),
    ],
    "bases": [
        (
            "101_2",
            ["101_{2}", "101₂", "(101)_2", r"101_{\text{two}}", "101 base 2", "101"],
            ["101_3", "100_2", "5"],
        ),
        ("4210_{5}", ["4210_5", r"4210 \text{ (base 5)}"], ["4210_{6}", "4210_{10}"]),
        ("1A_{16}", [r"\text{1A}_{16}"], ["1A_{12}", "1B_{16}"]),
        ("12_3, 14_5", ["14_5, 12_3"], ["12_5, 14_3"]),
        ("0x1F", ["0x1f", "1F_{16}"], ["0x2F", "0"]),
        ("12_b", ["12_{b}"], ["12_c", "12_3"]),
        ("0b101", ["101_2"], ["0b110"]),
        ("101", ["101_{10}"], ["101_2"]),
        (r"\log_2 8", ["3"], [r"\log_3 8"]),
    ],
    "times and ratios": [
        (
            "4:30",
            ["04:30", r"4\!:\!30", r"4:30 \text{ p.m.}"],
            ["2:15", r"\frac{2}{15}", "4:31", "16:30"],
        ),
        (
            r"\text{4:30 p.m.}",
            ["4:30 PM", "16:30", "4:30"],
            ["4:30 a.m.", "2:15 p.m.", r"4:30\text{ AM}"],
        ),
        ("4 pm", ["4:00 p.m.", "4"], ["4 am"]),
        ("1:20:30", ["01:20:30"], ["1:30:20", "2:40:30"]),
        ("4:30, 6:00", ["6:00, 4:30"], ["2:15, 6:00"]),
        ("2 hours 30 minutes", [r"2\text{ h }30\text{ min}"], ["3 hours 20 minutes"]),
        (r"30^\circ 15'", ["30° 15\u2032"], [r"15^\circ 30'"]),
        ("2024-01-05", [r"\text{2024-01-05}"], ["2024-05-01", "2018"]),
        ("2:3", ["4:6", r"\frac{2}{3}"], ["3:2"]),
        ("1:2:3", ["2 : 4 : 6"], ["1:3:2"]),
    ],
    "symbols": [
        (
            r"\frac14 E_{1}+\frac34 E_{2}",
            [r"\frac{E_1 + 3E_2}{4}", "¼E₁ + ¾E₂"],
            [r"\frac34 E_1+\frac14 E_2", "E"],
        ),
        ("I_1 - I_2", ["-I_2 + I_1"], ["I_2 - I_1", "0"]),
        ("e_1 + 2e_2", ["2e_2 + e_1"], ["2e_1 + e_2"]),
        (r"\gamma_1", [r"\gamma_{1}"], [r"\gamma_2"]),
        ("a_{n+1} x_1^2", ["x_1^2 a_{n + 1}"], ["a_n x_1^2", "a_{n+1} x_2^2"]),
        ("x_1^2", ["x^2_1", "x^{2}_{1}"], ["x^2_2"]),
        ("R - r", ["-r + R"], ["r - R", "0"]),
        ("y' + y", ["y + y'"], ["2y"]),
        ("2t", [r"t \cdot 2"], ["2", "2s"]),
        ("2ab", ["2ba"], ["2", "2bc"]),
        ("x + 3m", ["3m + x"], ["x + 3", "x + 3h"]),
    ],
    "Unicode": [
        (r"90^\circ", ["90°", "90º", "90"], ["91°"]),
        (r"3\sqrt{2}", ["3√2", "√18", "3·√(2)", "3√{2}"], ["2√3", "32"]),
        (r"\frac{\sqrt{x+1}}{2}", ["√(x+1)/2"], ["√x+1/2"]),
        (r"\sqrt{2+\sqrt{3}}", ["√(2+√3)"], ["√2+√3"]),
        ("x^2", ["x²"], ["x³", "2x"]),
        ("0.001", ["10⁻³"], ["10³"]),
        (r"\frac{3}{2}", ["1½", "³\u2044₂", "3÷2", "\uff11.\uff15"], ["½", "11/2"]),
        (r"-2\pi", ["\u22122π", "\u22122\u00d7π"], ["2π"]),
        ("2", ["∛8", "³√8"], ["√8"]),
        (r"\varphi \Delta", ["φ\u2206"], ["θ\u2206"]),
        (r"1 \pm \sqrt{19}", ["1 ± √19"], ["1 + √19"]),
        (r"\sin\theta", [r"\sin θ"], [r"\sin φ"]),
        (
            r"(-\infty, 2) \cup (3, \infty)",
            ["(\u2212∞, 2) \u222a (3, ∞)"],
            ["(\u2212∞, 2] \u222a (3, ∞)"],
        ),
    ],
    "inequalities": [
        (
            r"[3,\infty)",
            [r"x \ge 3", "x ≥ 3", "x >= 3", r"3 \leq x", r"\{x \mid x \geq 3\}"],
            ["x > 3", r"x \le 3"],
        ),
        (
            "(-2, 2)",
            ["-2 < x < 2", r"x > -2 \text{ and } x < 2"],
            ["x^2 < 4", "x > -2 or x < 2", "x > -2 and y < 2"],
        ),
        (r"x \in [-2,7]", [r"-2 \le x \le 7", "[-2, 7]"], [r"-2 < x \le 7"]),
        (
            r"(-\infty, 2) \cup (3, \infty)",
            [r"x < 2 \text{ or } x > 3", "x>3 or x<2"],
            ["x < 2", "x < 2 and x > 3"],
        ),
        (r"(-\infty, 2) \cup (2, \infty)", ["x ≠ 2"], [r"x \neq 3"]),
        (r"x \le \frac{1}{2}", [r"(-\infty, 0.5]", "x ⩽ ½"], [r"(-\infty, 0.5)", r"y \le \frac12"]),
        (r"(-\infty, -1) \cup (1, \infty)", ["x < -1, x > 1"], ["x > -1, x < 1", "x < -1, y > 1"]),
        (
            r"(0, 9) \cup (9, 36)",
            [r"0 < x < 36, x \ne 9", r"0 < x < 9, 9 < x < 36, x \in \mathbb{R}"],
            ["0 < x < 36"],
        ),
        ("3", [], [r"x \ge 3", "x < 3"]),
    ],
    "numbers side by side": [
        ("7", [], ["4(3)", "(4)(3)", "3 4", r"3 \quad 4"]),
        ("12", ["4(3)", r"4\binom{3}{1}", "12 cm²", "12 m/s", "€12", "12℃"], ["12 x"]),
        (r"\frac{7}{2}", ["3 1/2", r"3\frac{1}{2}"], [r"3\left(\frac{1}{2}\right)"]),
        ("1000", ["1 000"], ["999 1"]),
        (r"10\%, 20\%", [r"20\%, 10\%"], [r"10\%, 30\%"]),
        (r"\frac{\pi}{4} + \log_2 3", ["pi/4 + log₂3"], ["pi/4 + log₃2"]),
    ],
    "choices": [
        ("5", [r"\textbf{(C) } 5", r"\text{(C)}\ 5"], [r"\textbf{(C) } 6"]),
        (
            "C",
            [r"\textbf{(C) } 5"],
            [r"\textbf{(D) } 5", r"\text{(C)}, D", r"\text{(C)} \text{ or } \text{(D)}"],
        ),
        (r"\textbf{(C)}\ 5", ["5", "C", r"\text{(C)}"], [r"\text{(D) } 5", r"\text{(C) } 6"]),
    ],
    "units and prose": [
        (r"5 \text{ cm}", ["5", "5 centimeters", "5cm"], ["5 m", r"5 \text{ inches}"]),
        (
            r"5 \text{ m/s}",
            ["5", "5 m/s", r"5 \text{ meters per second}"],
            ["5 km/h", r"5 \text{ m/min}"],
        ),
        (
            r"60 \text{ mph}",
            [r"60 \text{ miles an hour}", r"60 \text{ mi/h}"],
            [r"60 \text{ km/h}", "60 kph"],
        ),
        (
            r"9 \text{ dollars per hour}",
            [r"9 \text{ dollars}"],
            [r"9 \text{ dollars a day}", r"9 \text{ cents}"],
        ),
        ("5", ["5 m", "5m", r"5\,\mathrm{kg}", r"\$5", "x = 5", r"5 \text{ km/h}"], ["7 ?? 5"]),
        (
            "5",
            ["= 5", r"5 \text{ m/s}^2", r"5 \text{ (to 1 figure)}"],
            [r"5 \text{ or 6}", r"5 \text{ to 6 cm}"],
        ),
        (
            r"3\text{ m}, 4\text{ m}",
            ["4, 3", r"3 \text{ m} \text{ and } 4 \text{ m}"],
            [r"3\text{ m}, 5\text{ m}", "3"],
        ),
        (r"0.1\overline{6}", ["1/6"], ["0.16", r"0.\overline{16}"]),
        (
            r"\begin{pmatrix}1\\x_1\end{pmatrix}",
            [r"\begin{pmatrix} 1 \\ x_{1} \end{pmatrix}"],
            ["(1, x_2)"],
        ),
        (r"12.5\%", ["12.5", "0.125", "12.5%"], ["1.25"]),
        ("10000", [r"10\,000", "10,000", r"10,\!000"], ["10"]),
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_answers_are_compared_by_meaning(kind):
    expected = {
        (truth, answer): answer in right
        for truth, right, wrong in KINDS[kind]
        for answer in [*right, *wrong]
    }
    misjudged = [
        pair
        for pair, right in expected.items()
        if equals_any(pair[1], [pair[0]], [], False) != right
    ]
    assert misjudged == []


def test_the_question_says_what_is_a_ratio_and_which_base_is_meant():
    games = [
        (row("3:10", "What is the ratio?"), r"\boxed{\frac{3}{10}}"),
        (row("3:10", "When does it end?"), r"\boxed{\frac{3}{10}}"),
        (row("52", "Give it in base $8$."), r"\boxed{52_8}"),
        (row("52", "Give it in base $8$."), r"\boxed{52_7}"),
    ]
    assert [played.rewards[0] for played in play_all(games, env_class="math")] == [1, 0, 1, 0]


@pytest.fixture(scope="module")
def math500():
    return [
        json.loads(line)
        for line in needs.shared("data/math500/test.jsonl").read_text().splitlines()
    ]


def test_every_solution_of_math500_is_right(math500):
    assert (
        scores([(each["answer"], each["solution"]) for each in math500], env_class="math")
        == [1] * 500
    )


def test_no_answer_of_math500_is_right_with_a_number_changed(math500):
    accepted = []
    for truth in {each["answer"] for each in math500 if not each["answer"].isdecimal()}:
        for number in re.finditer(r"\d+", re.sub(r"(\\mbox\{.*\})\^2", r"\1", truth)):
            changed = str(int(number[0]) + 1).zfill(len(number[0]))
            answer = final_answer(
                f"\\boxed{{{truth[: number.start()]}{changed}{truth[number.end() :]}}}"
            )
            if equals_any(answer, [truth], [], False):
                accepted.append(answer)
    assert accepted == []
