"""The fixed text of an exported C file, and of the program that verifies it."""

FILE = """\
/* {header}
 * Exported by acritic. This file is C99 and allocates no memory. Link it with -lm.
 *
 * policy_act reads a raw observation and writes a valid action. Arrays are in row-major order and
 * must not overlap. A category is passed as its own value, not as a one-hot vector.
 *
{layout}
 *
 * If an input is NaN or infinite, or a category is out of range, every action is NaN.{usage}
 *
 * The constants take {constant_bytes:,} bytes, and the buffers take {buffer_bytes:,} bytes.
 * {storage_comment}
 */
#include <math.h>
#include <stddef.h>

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(_M_FP_FAST) \\
    || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Fast math removes the NaN checks and reorders sums. Add -fno-fast-math for this file."
#endif

{size_macros}
#ifndef POLICY_STORAGE
#define POLICY_STORAGE{storage_class}
#endif

void policy_act({parameters});
{definitions}
{function}({parameters})
{{
{buffers}    int valid = 1;

{input_checks}
    if (!valid) {{
        for (size_t i = 0; i < POLICY_ACTION_SIZE; i++) action[i] = NAN;
        return;
    }}

{statements}
}}
{entry_points}"""

STACK_STORAGE_COMMENT = """\
The buffers are on the stack, so policy_act is re-entrant. To make them static, and policy_act
 * not re-entrant, compile with -DPOLICY_STORAGE=static."""
STATIC_STORAGE_COMMENT = """\
The buffers are static, so policy_act is NOT re-entrant. To put them on the stack, and make
 * policy_act re-entrant, compile with -DPOLICY_STORAGE=auto."""
MASK_COMMENT = """
 * `mask` is 1 for a valid action and 0 otherwise. If it allows no action, every action is NaN."""
STATE_COMMENT = """
 *
 * `state` is the policy's memory, and the caller owns it. Set it to zeros at the start of each
 * episode, and call policy_act once per step. A call with invalid input leaves it unchanged."""
DOUBLE_COMMENT = """
 *
 * Call policy_act_double, which takes `const double *obs`, because this policy needs more
 * precision than a float has. Its other parameters are those of policy_act."""

# The last element of `result` is the mask check.
STORE_ACTION = (
    "for (size_t i = 0; i < POLICY_ACTION_SIZE; i++) action[i] = {valid} ? result[i] : NAN;"
)
STORE_STATE = """\
for (size_t i = 0; i < POLICY_STATE_SIZE; i++)
    state[i] = {valid} ? result[POLICY_ACTION_SIZE + i] : state[i];"""

# A policy with origins subtracts them in double precision, before it rounds its inputs to float.
# The macros keep the name of policy_act_double in step with -Dpolicy_act=another_name.
ORIGIN_DEFINITIONS = """
#define POLICY_JOIN(name, suffix) name##suffix
#define POLICY_NAME(name, suffix) POLICY_JOIN(name, suffix)
#define POLICY_ACT_DOUBLE POLICY_NAME(policy_act, _double)

static const double origins[POLICY_OBS_SIZE] = {{
    {origins}
}};

void POLICY_ACT_DOUBLE(const double *obs, {parameters});
"""
ORIGIN_ENTRY_POINT = """
void {name}(const {obs_type} *obs, {parameters})
{{
    POLICY_STORAGE float offsets[POLICY_OBS_SIZE];
    for (size_t i = 0; i < POLICY_OBS_SIZE; i++) offsets[i] = (float)((double)obs[i] - origins[i]);
    act_on_offsets(offsets, {arguments});
}}
"""

# It reads rows of doubles from the file "inputs". For each row, it writes the action and then the
# updated state, which is the last input, to the file "outputs".
TEST_HARNESS = """
#include <stdio.h>
int main(void)
{{
    static double doubles[{input_size}];
    static float floats[{input_size}], action[POLICY_ACTION_SIZE];
    FILE *in = fopen("inputs", "rb"), *out = fopen("outputs", "wb");
    while (fread(doubles, sizeof doubles, 1, in) == 1) {{
        for (size_t i = 0; i < {input_size}; i++) floats[i] = (float)doubles[i];
        {function}({arguments}, action);
        fwrite(action, sizeof action, 1, out);
        fwrite(floats + {input_size} - {state_size}, sizeof *floats, {state_size}, out);
    }}
    return fclose(out);
}}
"""
