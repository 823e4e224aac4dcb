"""One neuron on OpenCL, where the weight, the input and the output all lie in your own memory."""

import mmap

import numpy as np
from onnx import numpy_helper, parser

import moorage
from moorage.memory import Block, MemorySource


class PageAllocator:
    """An allocator is these three members."""

    source = MemorySource.HOST

    def allocate(self, size: int, alignment: int) -> Block:
        print(f"allocating {size} bytes")
        return Block.from_buffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))

    def free(self, block: Block) -> None:
        block.owner.close()


model = parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17]>
    neuron (float[1, 1] x) => (float[1, 1] y) { y = Gemm(x, weight) }
""")
model.graph.initializer.append(numpy_helper.from_array(np.float32([[1]]), "weight"))

with moorage.Runtime(allocators={"cl": PageAllocator()}) as runtime:
    network = runtime.load(model, backends=["cl"])
    x = runtime.allocate_tensor("cl", (1, 1), "float32")
    y = runtime.allocate_tensor("cl", (1, 1), "float32")
    if x.zero_copy:
        binding = network.bind({"x": x}, {"y": y}, copy=False)
    else:  # a discrete GPU keeps a shadow of host memory, which copy=False would refuse
        binding = network.bind({"x": x}, {"y": y})

    with x.map("w") as array:
        array[0, 0] = 10
    binding.run()
    with y.map("r") as array:
        print("output:", array[0, 0])
