// x * sigmoid(x), for a tensor of any rank. Both ops become one device function.
func.func @main(%x: tensor<*xf32>) -> tensor<*xf32> {
  %gate = "tf.Sigmoid"(%x) : (tensor<*xf32>) -> tensor<*xf32>
  %y = "tf.Mul"(%x, %gate) : (tensor<*xf32>, tensor<*xf32>) -> tensor<*xf32>
  return %y : tensor<*xf32>
}
