!register = !quantum.register<2 : i64, complex<f64>>
module {
  func.func @main(%angles: tensor<2xf32>) -> (tensor<3xi1>, tensor<3xf64>) {
    %c = stablehlo.constant dense<false> : tensor<3xi1>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<3xf64>
    %c_0 = stablehlo.constant dense<3> : tensor<i64>
    %c_1 = stablehlo.constant dense<0> : tensor<i64>
    %extracted = tensor.extract %c_1[] : tensor<i64>
    %extracted_2 = tensor.extract %c_0[] : tensor<i64>
    %c_3 = stablehlo.constant dense<1> : tensor<i64>
    %extracted_4 = tensor.extract %c_3[] : tensor<i64>
    %0:2 = scf.for %arg1 = %extracted to %extracted_2 step %extracted_4 iter_args(%arg2 = %c, %arg3 = %cst) -> (tensor<3xi1>, tensor<3xf64>)  : i64 {
      %from_elements = tensor.from_elements %arg1 : tensor<i64>
      %1 = stablehlo.reshape %from_elements : (tensor<i64>) -> tensor<1xi64>
      %2 = "quantum.alloc"() {qubits = 2 : i64} : () -> !register
      %3 = "quantum.x"(%2) {wires = [0]} : (!register) -> !register
      %4:2 = "quantum.measure"(%3) {wire = 0 : i64} : (!register) -> (!register, tensor<i1>)
      %5 = stablehlo.slice %angles [0:1] : (tensor<2xf32>) -> tensor<1xf32>
      %6 = stablehlo.reshape %5 : (tensor<1xf32>) -> tensor<f32>
      %7 = "quantum.ry"(%4#0, %6) {wires = [1]} : (!register, tensor<f32>) -> !register
      %8 = "quantum.expval"(%7) {operandSegmentSizes = array<i32: 1, 0, 0>, words = ["IZ"]} : (!register) -> tensor<f64>
      %9 = stablehlo.reshape %4#1 : (tensor<i1>) -> tensor<1xi1>
      %c_5 = stablehlo.constant dense<-3> : tensor<1xi64>
      %10 = stablehlo.compare GE, %1, %c_5 : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xi1>
      %c_6 = stablehlo.constant dense<3> : tensor<1xi64>
      %11 = stablehlo.compare LT, %1, %c_6 : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xi1>
      %12 = stablehlo.and %10, %11 : tensor<1xi1>
      %c_7 = stablehlo.constant dense<-9223372036854775808> : tensor<1xi64>
      %13 = stablehlo.select %12, %c_7, %1 : tensor<1xi1>, tensor<1xi64>
      %c_8 = stablehlo.constant dense<-9223372036854775808> : tensor<i64>
      %14 = stablehlo.reduce(%13 init: %c_8) applies stablehlo.maximum across dimensions = [0] : (tensor<1xi64>, tensor<i64>) -> tensor<i64>
      %c_9 = stablehlo.constant dense<true> : tensor<i1>
      %15 = stablehlo.reduce(%12 init: %c_9) applies stablehlo.and across dimensions = [0] : (tensor<1xi1>, tensor<i1>) -> tensor<i1>
      "bridge.check"(%15, %14) {error = "IndexError", message = "index {} is out of bounds for dimension 0 with size 3"} : (tensor<i1>, tensor<i64>) -> ()
      %c_10 = stablehlo.constant dense<0> : tensor<1xi64>
      %16 = stablehlo.compare LT, %1, %c_10 : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xi1>
      %17 = stablehlo.add %1, %c_6 : tensor<1xi64>
      %18 = stablehlo.select %16, %17, %1 : tensor<1xi1>, tensor<1xi64>
      %19 = stablehlo.reshape %18 : (tensor<1xi64>) -> tensor<1x1xi64>
      %20 = "stablehlo.scatter"(%arg2, %19, %9) <{scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
      ^bb0(%arg4: tensor<i1>, %arg5: tensor<i1>):
        stablehlo.return %arg5 : tensor<i1>
      }) : (tensor<3xi1>, tensor<1x1xi64>, tensor<1xi1>) -> tensor<3xi1>
      %21 = stablehlo.reshape %8 : (tensor<f64>) -> tensor<1xf64>
      "bridge.check"(%15, %14) {error = "IndexError", message = "index {} is out of bounds for dimension 0 with size 3"} : (tensor<i1>, tensor<i64>) -> ()
      %22 = "stablehlo.scatter"(%arg3, %19, %21) <{scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
      ^bb0(%arg4: tensor<f64>, %arg5: tensor<f64>):
        stablehlo.return %arg5 : tensor<f64>
      }) : (tensor<3xf64>, tensor<1x1xi64>, tensor<1xf64>) -> tensor<3xf64>
      scf.yield %20, %22 : tensor<3xi1>, tensor<3xf64>
    }
    return %0#0, %0#1 : tensor<3xi1>, tensor<3xf64>
  }
}
