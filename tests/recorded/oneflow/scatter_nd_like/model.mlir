module {
  oneflow.job @Graph_0(%arg0: tensor<6x4xf32>, %arg1: tensor<9x1xsi64>, %arg2: tensor<9x4xf32>) -> tensor<6x4xf32> {
    %output = "oneflow.input"(%arg0) {data_type = 2 : i32, device_name = ["@0:0"], device_tag = "cpu", hierarchy = [1], is_dynamic = false, nd_sbp = ["B"], op_name = "_Graph_0_input.0.0_2", output_lbns = ["_Graph_0_input.0.0_2/out"], scope_symbol_id = 12 : i64, shape = [6 : si64, 4 : si64]} : (tensor<6x4xf32>) -> tensor<6x4xf32>
    %output_0 = "oneflow.input"(%arg1) {data_type = 6 : i32, device_name = ["@0:0"], device_tag = "cpu", hierarchy = [1], is_dynamic = false, nd_sbp = ["B"], op_name = "_Graph_0_input.0.1_3", output_lbns = ["_Graph_0_input.0.1_3/out"], scope_symbol_id = 12 : i64, shape = [9 : si64, 1 : si64]} : (tensor<9x1xsi64>) -> tensor<9x1xsi64>
    %output_1 = "oneflow.input"(%arg2) {data_type = 2 : i32, device_name = ["@0:0"], device_tag = "cpu", hierarchy = [1], is_dynamic = false, nd_sbp = ["B"], op_name = "_Graph_0_input.0.2_4", output_lbns = ["_Graph_0_input.0.2_4/out"], scope_symbol_id = 12 : i64, shape = [9 : si64, 4 : si64]} : (tensor<9x4xf32>) -> tensor<9x4xf32>
    %0 = "oneflow.scatter_nd_like"(%output, %output_0, %output_1) {device_name = ["@0:0"], device_tag = "cpu", hierarchy = [1], op_name = "scatter_nd_like-0", scope_symbol_id = 12 : i64} : (tensor<6x4xf32>, tensor<9x1xsi64>, tensor<9x4xf32>) -> tensor<6x4xf32>
    %output_2 = "oneflow.output"(%0) {data_type = 2 : i32, device_name = ["@0:0"], device_tag = "cpu", hierarchy = [1], is_dynamic = false, nd_sbp = ["B"], op_name = "_Graph_0_output.0.0_2", output_lbns = ["_Graph_0_output.0.0_2/out"], scope_symbol_id = 12 : i64, shape = [6 : si64, 4 : si64]} : (tensor<6x4xf32>) -> tensor<6x4xf32>
    oneflow.return %output_2 : tensor<6x4xf32>
  }
}
