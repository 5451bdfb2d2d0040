"""check_compiled.py LIBRARY reads the compiled kernels, with cuobjdump and nvdisasm."""

import re
import subprocess
import sys

kernels = set()
faults = []
listing = subprocess.run(["cuobjdump", "-sass", sys.argv[1]], capture_output=True, check=True)
for part in listing.stdout.decode().split("code for ")[1:]:
    for function in part.split("Function : ")[1:]:
        found = re.match(
            r"\S+?\d+(Forward|Backward[A-Za-z]+?)ILNS_5DTypeE(\d)ELi(\d+)E(\w{3})", function
        )
        if not found:
            continue
        kernel = (part.split()[0], *found.groups())
        kernels.add(kernel)
        faults += [f"{kernel} has no {x}" for x in ("HMMA", "LDSM", "LDGSTS") if x not in function]
        if found[3] != "256" and re.search(r"\b(STL|LDL)\b", function):
            faults.append(f"{kernel} spills registers")
# Two architectures and types of three kernels in five variants, and of the two biases' in three.
if len(kernels) != 2 * 2 * (3 * 5 + 2 * 3):
    faults.append(f"found {len(kernels)} kernels")
sys.exit("\n".join(faults) or 0)
