"""Writes wgmma.cuh. A matrix instruction must name each of its registers, so each width differs."""

from collections.abc import Iterable


def from_shared(widths: Iterable[int], operands: str) -> str:
    """Declares `wgmma<WIDTH>`, which multiplies 64 rows by WIDTH, over 32 bytes of each."""
    signature = "wgmma{}(float* sums, u64 left, u64 right, int adds)"
    depth, flags = (32, "1, 1") if operands == "e4m3" else (16, "1, 1, 0, 0")
    kind = f"k{depth}.f32.{operands}.{operands}"
    lines = [f"template <int> INLINE void {signature.format('')};"]
    for width in widths:
        names, outputs, n = _sums(width)
        lines.append(
            f"template <> INLINE void {signature.format(f'<{width}>')} {{ asm volatile("
            f'"{{.reg .pred p; setp.ne.b32 p, %{n + 2}, 0; wgmma.mma_async.sync.aligned'
            f'.m64n{width}{kind} {names}, %{n}, %{n + 1}, p, {flags};}}"'
            f' : {outputs} : "l"(left), "l"(right), "r"(adds)); }}'
        )
    return "\n".join(lines) + "\n"


def from_registers(width: int, operands: str) -> str:
    """Declares `wgmma_from_registers`, which adds [64, 16] in registers times [16, width]."""
    names, outputs, n = _sums(width)
    return (
        "INLINE void wgmma_from_registers(float* sums, const u32* left, u64 right) { asm volatile("
        f'"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{operands}.{operands} {names},'
        f' {{%{n}, %{n + 1}, %{n + 2}, %{n + 3}}}, %{n + 4}, 1, 1, 1, 1;" : {outputs}'
        ' : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)); }\n'
    )


def _sums(width: int) -> tuple[str, str, int]:
    """Returns a thread's sums as the instruction names them, their bindings, and their number."""
    count = width // 2
    names = ", ".join(f"%{n}" for n in range(count))
    return f"{{{names}}}", ", ".join(f'"+f"(sums[{n}])' for n in range(count)), count
