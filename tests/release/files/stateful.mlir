module attributes {bridge.weights_file = "stateful.safetensors"} {
  func.func @main(%x: tensor<3xf32>, %total: tensor<3xcomplex<f64>> {bridge.weight = "total"}) -> (tensor<3xcomplex<f64>>, tensor<3xf32>, tensor<3xcomplex<f64>> {bridge.writes = 1 : i64}) {
    %0 = stablehlo.convert %x : (tensor<3xf32>) -> tensor<3xf64>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<3xf64>
    %1 = stablehlo.complex %0, %cst : tensor<3xcomplex<f64>>
    %2 = stablehlo.add %total, %1 : tensor<3xcomplex<f64>>
    %cst_0 = stablehlo.constant dense<2.000000e+00> : tensor<f64>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<f64>
    %3 = stablehlo.complex %cst_0, %cst_1 : tensor<complex<f64>>
    %4 = stablehlo.broadcast_in_dim %3, dims = [] : (tensor<complex<f64>>) -> tensor<3xcomplex<f64>>
    %5 = stablehlo.multiply %2, %4 : tensor<3xcomplex<f64>>
    %6 = scf.while (%arg2 = %x) : (tensor<3xf32>) -> tensor<3xf32> {
      %7 = stablehlo.abs %arg2 : tensor<3xf32>
      %cst_2 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %8 = stablehlo.reduce(%7 init: %cst_2) applies stablehlo.add across dimensions = [0] : (tensor<3xf32>, tensor<f32>) -> tensor<f32>
      %cst_3 = stablehlo.constant dense<9.000000e+00> : tensor<f32>
      %9 = stablehlo.compare LT, %8, %cst_3 : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %extracted = tensor.extract %9[] : tensor<i1>
      scf.condition(%extracted) %arg2 : tensor<3xf32>
    } do {
    ^bb0(%arg2: tensor<3xf32>):
      %cst_2 = stablehlo.constant dense<2.000000e+00> : tensor<3xf32>
      %7 = stablehlo.multiply %arg2, %cst_2 : tensor<3xf32>
      scf.yield %7 : tensor<3xf32>
    }
    return %5, %6, %2 : tensor<3xcomplex<f64>>, tensor<3xf32>, tensor<3xcomplex<f64>>
  }
}
