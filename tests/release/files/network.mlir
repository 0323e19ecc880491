module attributes {bridge.size_conditions = ["0 <= batch"], bridge.weights_file = "network.safetensors"} {
  func.func @main(%input: tensor<?x3xf32> {bridge.shape = ["batch", "3"]}, %_0_weight: tensor<4x3xf32> {bridge.weight = "0.weight"}, %_0_bias: tensor<4xf32> {bridge.weight = "0.bias"}, %_1_weight: tensor<4xf32> {bridge.weight = "1.weight"}, %_1_bias: tensor<4xf32> {bridge.weight = "1.bias"}) -> tensor<?x4xf32> {
    %0 = stablehlo.get_dimension_size %input, dim = 0 : (tensor<?x3xf32>) -> tensor<i32>
    %1 = stablehlo.convert %0 : (tensor<i32>) -> tensor<i64>
    %2 = stablehlo.dot_general %input, %_0_weight, contracting_dims = [1] x [1] : (tensor<?x3xf32>, tensor<4x3xf32>) -> tensor<?x4xf32>
    %3 = stablehlo.reshape %1 : (tensor<i64>) -> tensor<1xi64>
    %c = stablehlo.constant dense<4> : tensor<i64>
    %4 = stablehlo.reshape %c : (tensor<i64>) -> tensor<1xi64>
    %5 = stablehlo.concatenate %3, %4, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %6 = stablehlo.dynamic_broadcast_in_dim %_0_bias, %5, dims = [1] : (tensor<4xf32>, tensor<2xi64>) -> tensor<?x4xf32>
    %7 = stablehlo.add %2, %6 : tensor<?x4xf32>
    %8 = stablehlo.composite "module.LayerNorm" %7, %_1_weight, %_1_bias {composite_attributes = {elementwise_affine = true, eps = 1.000000e-05 : f64, normalized_shape = [4], training = true}, decomposition = @module.LayerNorm.0} : (tensor<?x4xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %9 = stablehlo.tanh %8 : tensor<?x4xf32>
    return %9 : tensor<?x4xf32>
  }
  func.func private @module.LayerNorm.0(%arg0: tensor<?x4xf32>, %arg1: tensor<4xf32>, %arg2: tensor<4xf32>) -> tensor<?x4xf32> {
    %0 = stablehlo.get_dimension_size %arg0, dim = 0 : (tensor<?x4xf32>) -> tensor<i32>
    %1 = stablehlo.convert %0 : (tensor<i32>) -> tensor<i64>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %2 = stablehlo.reduce(%arg0 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<?x4xf32>, tensor<f32>) -> tensor<?xf32>
    %3 = stablehlo.reshape %1 : (tensor<i64>) -> tensor<1xi64>
    %c = stablehlo.constant dense<1> : tensor<i64>
    %4 = stablehlo.reshape %c : (tensor<i64>) -> tensor<1xi64>
    %5 = stablehlo.concatenate %3, %4, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %6 = stablehlo.slice %5 [0:1] : (tensor<2xi64>) -> tensor<1xi64>
    %7 = stablehlo.reshape %6 : (tensor<1xi64>) -> tensor<i64>
    %8 = stablehlo.reshape %7 : (tensor<i64>) -> tensor<1xi64>
    %9 = stablehlo.concatenate %8, %4, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %10 = stablehlo.dynamic_broadcast_in_dim %2, %9, dims = [0] : (tensor<?xf32>, tensor<2xi64>) -> tensor<?x1xf32>
    %cst_0 = stablehlo.constant dense<4.000000e+00> : tensor<f32>
    %11 = stablehlo.dynamic_broadcast_in_dim %cst_0, %5, dims = [] : (tensor<f32>, tensor<2xi64>) -> tensor<?x1xf32>
    %12 = stablehlo.compare NE, %10, %10 : (tensor<?x1xf32>, tensor<?x1xf32>) -> tensor<?x1xi1>
    %13 = stablehlo.select %12, %10, %11 : tensor<?x1xi1>, tensor<?x1xf32>
    %14 = stablehlo.divide %10, %13 : tensor<?x1xf32>
    %c_1 = stablehlo.constant dense<4> : tensor<i64>
    %15 = stablehlo.reshape %c_1 : (tensor<i64>) -> tensor<1xi64>
    %16 = stablehlo.concatenate %3, %15, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %17 = stablehlo.dynamic_broadcast_in_dim %14, %16, dims = [0, 1] : (tensor<?x1xf32>, tensor<2xi64>) -> tensor<?x4xf32>
    %18 = stablehlo.subtract %arg0, %17 : tensor<?x4xf32>
    %19 = stablehlo.multiply %18, %18 : tensor<?x4xf32>
    %20 = stablehlo.reduce(%19 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<?x4xf32>, tensor<f32>) -> tensor<?xf32>
    %21 = stablehlo.dynamic_broadcast_in_dim %20, %9, dims = [0] : (tensor<?xf32>, tensor<2xi64>) -> tensor<?x1xf32>
    %22 = stablehlo.compare NE, %21, %21 : (tensor<?x1xf32>, tensor<?x1xf32>) -> tensor<?x1xi1>
    %23 = stablehlo.select %22, %21, %11 : tensor<?x1xi1>, tensor<?x1xf32>
    %24 = stablehlo.divide %21, %23 : tensor<?x1xf32>
    %cst_2 = stablehlo.constant dense<9.99999974E-6> : tensor<f32>
    %25 = stablehlo.dynamic_broadcast_in_dim %cst_2, %5, dims = [] : (tensor<f32>, tensor<2xi64>) -> tensor<?x1xf32>
    %26 = stablehlo.add %24, %25 : tensor<?x1xf32>
    %27 = stablehlo.rsqrt %26 : tensor<?x1xf32>
    %28 = stablehlo.dynamic_broadcast_in_dim %27, %16, dims = [0, 1] : (tensor<?x1xf32>, tensor<2xi64>) -> tensor<?x4xf32>
    %29 = stablehlo.multiply %18, %28 : tensor<?x4xf32>
    %30 = stablehlo.dynamic_broadcast_in_dim %arg1, %16, dims = [1] : (tensor<4xf32>, tensor<2xi64>) -> tensor<?x4xf32>
    %31 = stablehlo.multiply %29, %30 : tensor<?x4xf32>
    %32 = stablehlo.dynamic_broadcast_in_dim %arg2, %16, dims = [1] : (tensor<4xf32>, tensor<2xi64>) -> tensor<?x4xf32>
    %33 = stablehlo.add %31, %32 : tensor<?x4xf32>
    return %33 : tensor<?x4xf32>
  }
}
