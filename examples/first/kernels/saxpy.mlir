// a * x + y, for vectors of any one length.
func.func @main(%a: tensor<f32>, %x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %scaled = chlo.broadcast_multiply %a, %x : (tensor<f32>, tensor<?xf32>) -> tensor<?xf32>
  %sum = stablehlo.add %scaled, %y : tensor<?xf32>
  return %sum : tensor<?xf32>
}
