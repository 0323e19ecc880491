!register = !quantum.register<2 : i64, complex<f64>>
module attributes {bridge.weights_file = "layers.safetensors"} {
  func.func @main(%input: tensor<2xf32>, %_1_weight: tensor<1x2xf32> {bridge.weight = "1.weight"}, %_2_weight: tensor<1x2x3xf32> {bridge.weight = "2.weight"}) -> tensor<2xf32> {
    %0 = "quantum.alloc"() {qubits = 2 : i64} : () -> !register
    %1 = stablehlo.slice %input [0:1] : (tensor<2xf32>) -> tensor<1xf32>
    %2 = stablehlo.reshape %1 : (tensor<1xf32>) -> tensor<f32>
    %3 = "quantum.ry"(%0, %2) {wires = [0]} : (!register, tensor<f32>) -> !register
    %4 = stablehlo.slice %input [1:2] : (tensor<2xf32>) -> tensor<1xf32>
    %5 = stablehlo.reshape %4 : (tensor<1xf32>) -> tensor<f32>
    %6 = "quantum.ry"(%3, %5) {wires = [1]} : (!register, tensor<f32>) -> !register
    %7 = stablehlo.reshape %_1_weight : (tensor<1x2xf32>) -> tensor<2xf32>
    %8 = stablehlo.slice %7 [0:1] : (tensor<2xf32>) -> tensor<1xf32>
    %9 = stablehlo.reshape %8 : (tensor<1xf32>) -> tensor<f32>
    %10 = "quantum.rx"(%6, %9) {wires = [0]} : (!register, tensor<f32>) -> !register
    %11 = stablehlo.slice %7 [1:2] : (tensor<2xf32>) -> tensor<1xf32>
    %12 = stablehlo.reshape %11 : (tensor<1xf32>) -> tensor<f32>
    %13 = "quantum.rx"(%10, %12) {wires = [1]} : (!register, tensor<f32>) -> !register
    %14 = "quantum.cnot"(%13) {wires = [0, 1]} : (!register) -> !register
    %15 = stablehlo.reshape %_2_weight : (tensor<1x2x3xf32>) -> tensor<2x3xf32>
    %16 = stablehlo.slice %15 [0:1, 0:3] : (tensor<2x3xf32>) -> tensor<1x3xf32>
    %17 = stablehlo.reshape %16 : (tensor<1x3xf32>) -> tensor<3xf32>
    %18 = stablehlo.slice %17 [0:1] : (tensor<3xf32>) -> tensor<1xf32>
    %19 = stablehlo.reshape %18 : (tensor<1xf32>) -> tensor<f32>
    %20 = stablehlo.slice %17 [1:2] : (tensor<3xf32>) -> tensor<1xf32>
    %21 = stablehlo.reshape %20 : (tensor<1xf32>) -> tensor<f32>
    %22 = stablehlo.slice %17 [2:3] : (tensor<3xf32>) -> tensor<1xf32>
    %23 = stablehlo.reshape %22 : (tensor<1xf32>) -> tensor<f32>
    %24 = "quantum.rot"(%14, %19, %21, %23) {wires = [0]} : (!register, tensor<f32>, tensor<f32>, tensor<f32>) -> !register
    %25 = stablehlo.slice %15 [1:2, 0:3] : (tensor<2x3xf32>) -> tensor<1x3xf32>
    %26 = stablehlo.reshape %25 : (tensor<1x3xf32>) -> tensor<3xf32>
    %27 = stablehlo.slice %26 [0:1] : (tensor<3xf32>) -> tensor<1xf32>
    %28 = stablehlo.reshape %27 : (tensor<1xf32>) -> tensor<f32>
    %29 = stablehlo.slice %26 [1:2] : (tensor<3xf32>) -> tensor<1xf32>
    %30 = stablehlo.reshape %29 : (tensor<1xf32>) -> tensor<f32>
    %31 = stablehlo.slice %26 [2:3] : (tensor<3xf32>) -> tensor<1xf32>
    %32 = stablehlo.reshape %31 : (tensor<1xf32>) -> tensor<f32>
    %33 = "quantum.rot"(%24, %28, %30, %32) {wires = [1]} : (!register, tensor<f32>, tensor<f32>, tensor<f32>) -> !register
    %34 = "quantum.cnot"(%33) {wires = [0, 1]} : (!register) -> !register
    %35 = "quantum.cnot"(%34) {wires = [1, 0]} : (!register) -> !register
    %36 = "quantum.expval_z"(%35) {wires = [0, 1]} : (!register) -> tensor<2xf64>
    %37 = stablehlo.convert %36 : (tensor<2xf64>) -> tensor<2xf32>
    return %37 : tensor<2xf32>
  }
}
