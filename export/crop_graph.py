"""The source of `runtime/preprocess/crop.onnx`: the runtime cannot import `onnx`.

TensorRT takes uint8 only into and out of a Cast, and has no antialiased Resize. So the graph casts
the frame, gathers each box's pixels, and multiplies them by the filter's weights. The products
are in FP16, on values centred on mid-grey, where its steps are finer.
"""

import onnx
import onnx.parser

from cdpm.runtime.preprocess.crop_graph import PATH

# For one axis, with M output pixels and S samples: `weights` is (N, M, S), and `offsets`,
# (N, 3, S), holds the samples' byte offsets in each plane.
_AXIS = """
    {a}_start = Gather<axis = 1>(boxes, {start})
    {a}_stop = Gather<axis = 1>(boxes, {stop})
    {a}_size_2d = Sub({a}_stop, {a}_start)
    {a}_size = Unsqueeze({a}_size_2d, i2)
    {a}_origin = Unsqueeze({a}_start, i2)

    {a}_sample_count_i = Shape(sample_{a}s)
    {a}_sample_count = Cast<to = 1>({a}_sample_count_i)
    {a}_spacing = Div({a}_size, {a}_sample_count)
    {a}_step = Max({a}_spacing, one)
    {a}_exact = Mul(sample_{a}s, {a}_step)
    {a}_position = Floor({a}_exact)
    {a}_is_inside = Less({a}_position, {a}_size)

    {a}_output_count_i = Shape(output_{a}s)
    {a}_output_count = Cast<to = 1>({a}_output_count_i)
    {a}_scale = Div({a}_size, {a}_output_count)
    {a}_radius = Max({a}_scale, one)
    {a}_outputs = Unsqueeze(output_{a}s, i1)
    {a}_center = Mul({a}_outputs, {a}_scale)
    {a}_sample_center = Add({a}_position, half)
    {a}_difference = Sub({a}_sample_center, {a}_center)
    {a}_distance = Abs({a}_difference)
    {a}_signed = Sub({a}_radius, {a}_distance)
    {a}_triangle = Relu({a}_signed)
    {a}_masked = Where({a}_is_inside, {a}_triangle, zero)
    {a}_total = ReduceSum({a}_masked, i2)
    {a}_normalized = Div({a}_masked, {a}_total)
    {a}_weights = Cast<to = 10>({a}_normalized)

    {a}_clamped = Where({a}_is_inside, {a}_position, zero)
    {a}_coordinate_f = Add({a}_origin, {a}_clamped)
    {a}_coordinate = Cast<to = 6>({a}_coordinate_f)
    {a}_in_plane = Div({a}_coordinate, subsampling)
    {a}_stride = Gather<axis = 1>(planes, {stride})
    {a}_offsets = Mul({a}_in_plane, {a}_stride)
"""
_GRAPH = f"""
<ir_version: 9, opset_import: ["": 18]>
crop (
    uint8[byte_count] frame,
    float[N, 4] boxes,
    int32[3, 4] planes,
    float[4, 3] color_transform,
    float[H] output_rows,
    float[W] output_columns,
    float[R] sample_rows,
    float[C] sample_columns
) => (uint8[N, H, W, 3] images, float[N] contrast)
<
    int64[1] i0 = {{0}}, int64[1] i1 = {{1}}, int64[1] i2 = {{2}}, int64[1] i3 = {{3}},
    int64[2] spatial_axes = {{2, 3}},
    float zero = {{0}}, float half = {{0.5}}, float one = {{1}}, float gray = {{128}},
    float white = {{255}}
> {{
    values = Cast<to = 10>(frame)
    plane_offsets = Gather<axis = 1>(planes, i0)
    subsampling = Gather<axis = 1>(planes, i3)
    {_AXIS.format(a="row", start="i1", stop="i3", stride="i1")}
    {_AXIS.format(a="column", start="i0", stop="i2", stride="i2")}
    row_starts = Add(row_offsets, plane_offsets)
    row_indices = Unsqueeze(row_starts, i3)
    column_indices = Unsqueeze(column_offsets, i2)
    indices = Add(row_indices, column_indices)
    uncentered = Gather(values, indices)
    gray_half = Cast<to = 10>(gray)
    samples = Sub(uncentered, gray_half)

    column_weights_t = Transpose<perm = [0, 2, 1]>(column_weights)
    column_filter = Unsqueeze(column_weights_t, i1)
    row_filter = Unsqueeze(row_weights, i1)
    resized_columns = MatMul(samples, column_filter)
    resized_half = MatMul(row_filter, resized_columns)
    centered_planes = Cast<to = 1>(resized_half)
    resized_planes = Add(centered_planes, gray)
    resized = Transpose<perm = [0, 2, 3, 1]>(resized_planes)

    color_matrix = Slice(color_transform, i0, i3, i0)
    color_bias = Gather(color_transform, i3)
    unbiased = MatMul(resized, color_matrix)
    rgb = Add(unbiased, color_bias)
    clipped = Clip(rgb, zero, white)
    rounded = Round(clipped)
    images = Cast<to = 2>(rounded)

    rgb_planes = Transpose<perm = [0, 3, 1, 2]>(rounded)
    block_means = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(rgb_planes)
    brightest = ReduceMax<keepdims = 0>(block_means, spatial_axes)
    darkest = ReduceMin<keepdims = 0>(block_means, spatial_axes)
    channel_contrast = Sub(brightest, darkest)
    contrast = ReduceMax<keepdims = 0>(channel_contrast, i1)
}}
"""


def build_crop_graph() -> onnx.ModelProto:
    model = onnx.parser.parse_model(_GRAPH)
    onnx.checker.check_model(model, full_check=True)
    return model


def write_crop_graph() -> None:
    """Call this after a change above. A test compares the file with `build_crop_graph`."""
    onnx.save(build_crop_graph(), PATH)
