; Conversions to and from half and bfloat, which LLVM calls where a CPU has no instruction for them. They are linked
; into every CPU kernel, since a system's libgcc may lack them. All round to nearest, with ties to even.
;
; LLVM IR has no hexadecimal integers, so here are the bit patterns below:
;   of a half    1024 the smallest normal, 31744 infinity, 32256 a quiet NaN, 32768 the sign
;   of a float   1056964608 is 0.5, 2139095040 infinity, and 939524096 is 127 - 15 in the exponent's place

define weak hidden float @__extendhfsf2(half %value) nounwind {
  %narrow = bitcast half %value to i16
  %bits = zext i16 %narrow to i32
  %magnitude = and i32 %bits, 32767
  %shifted = shl i32 %magnitude, 13
  %normal = add i32 %shifted, 939524096               ; This moves the exponent's bias from 15 to 127.
  %special = or i32 %shifted, 2139095040
  %units = uitofp i32 %magnitude to float
  %scaled = fmul float %units, 0x3E70000000000000     ; 2^-24
  %subnormal = bitcast float %scaled to i32
  %is_subnormal = icmp ult i32 %magnitude, 1024
  %is_special = icmp uge i32 %magnitude, 31744
  %finite = select i1 %is_subnormal, i32 %subnormal, i32 %normal
  %unsigned = select i1 %is_special, i32 %special, i32 %finite
  %sign = and i32 %bits, 32768
  %moved_sign = shl i32 %sign, 16
  %signed = or i32 %unsigned, %moved_sign
  %result = bitcast i32 %signed to float
  ret float %result
}

; Drops the lowest %count bits, and rounds what is left.
define internal i32 @round(i32 %bits, i32 %count) nounwind {
  %kept = lshr i32 %bits, %count
  %is_odd = and i32 %kept, 1
  %unit = shl i32 1, %count
  %below_unit = sub i32 %unit, 1
  %below_half = lshr i32 %below_unit, 1
  %bias = add i32 %below_half, %is_odd
  %biased = add i32 %bits, %bias
  %result = lshr i32 %biased, %count
  ret i32 %result
}

define weak hidden half @__truncsfhf2(float %value) nounwind {
  %bits = bitcast float %value to i32
  %magnitude = and i32 %bits, 2147483647
  %rebiased = sub i32 %magnitude, 939524096
  %rounded = call i32 @round(i32 %rebiased, i32 13)
  %normal = call i32 @llvm.umin.i32(i32 %rounded, i32 31744)
  ; Next to 0.5, the unit in a float's last place is a half's smallest subnormal, so the addition rounds to it.
  %absolute = bitcast i32 %magnitude to float
  %sum = fadd float %absolute, 0.5
  %sum_bits = bitcast float %sum to i32
  %subnormal = sub i32 %sum_bits, 1056964608
  %is_subnormal = icmp ult i32 %magnitude, 947912704  ; 2^-14
  %is_nan = icmp ugt i32 %magnitude, 2139095040
  %number = select i1 %is_subnormal, i32 %subnormal, i32 %normal
  %unsigned = select i1 %is_nan, i32 32256, i32 %number
  %high = lshr i32 %bits, 16
  %sign = and i32 %high, 32768
  %signed = or i32 %unsigned, %sign
  %narrow = trunc i32 %signed to i16
  %result = bitcast i16 %narrow to half
  ret half %result
}

define weak hidden bfloat @__truncsfbf2(float %value) nounwind {
  %bits = bitcast float %value to i32
  %rounded = call i32 @round(i32 %bits, i32 16)
  %high = lshr i32 %bits, 16
  %quiet = or i32 %high, 64
  %is_nan = fcmp uno float %value, 0.0
  %chosen = select i1 %is_nan, i32 %quiet, i32 %rounded
  %narrow = trunc i32 %chosen to i16
  %result = bitcast i16 %narrow to bfloat
  ret bfloat %result
}

; Narrows a double to a float, and picks the odd neighbour if it is inexact. Rounding that float again then gives the
; same result as rounding the double once.
define internal float @round_to_odd(double %value) nounwind {
  %nearest = fptrunc double %value to float
  %widened = fpext float %nearest to double
  %bits = bitcast float %nearest to i32
  %magnitude = call double @llvm.fabs.f64(double %value)
  %nearest_magnitude = call double @llvm.fabs.f64(double %widened)
  %went_outwards = fcmp ogt double %nearest_magnitude, %magnitude
  %step = zext i1 %went_outwards to i32
  %truncated = sub i32 %bits, %step
  %is_inexact = fcmp one double %widened, %value
  %sticky = zext i1 %is_inexact to i32
  %odd = or i32 %truncated, %sticky
  %result = bitcast i32 %odd to float
  ret float %result
}

define weak hidden half @__truncdfhf2(double %value) nounwind {
  %odd = call float @round_to_odd(double %value)
  %result = call half @__truncsfhf2(float %odd)
  ret half %result
}

define weak hidden bfloat @__truncdfbf2(double %value) nounwind {
  %odd = call float @round_to_odd(double %value)
  %result = call bfloat @__truncsfbf2(float %odd)
  ret bfloat %result
}
