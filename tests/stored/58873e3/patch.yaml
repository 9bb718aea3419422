schema: 1
patches:
- nodeid: test_it.py::test_healed
  target: t4
  fits:
    batch_size: 64
    grad_accum: 8
- nodeid: test_it.py::test_healed
  target: l4
  fits:
    batch_size: 128
    grad_accum: 4
