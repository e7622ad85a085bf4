"""The files that PyInstaller's import analysis misses."""

from PyInstaller.utils.hooks import collect_data_files, collect_dynamic_libs, collect_submodules

# Back ends and Pillow's readers are imported by name.
hiddenimports = [*collect_submodules("cdpm.runtime.backends"), "PIL.ImageOps"]
datas = collect_data_files("cdpm.runtime")
# OpenVINO opens its CPU plugin and its ONNX front end at run time.
binaries = collect_dynamic_libs("openvino", search_patterns=["*.so*", "*.dylib", "*.dll"])
# `private_pillow` imports Pillow a second time, from its directory.
module_collection_mode = {"PIL": "pyz+py"}
