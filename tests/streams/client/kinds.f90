! Puts one sample with every kind, and with sections of a(i, j, k) = 10000 i + 100 j + k.
program kinds
  use, intrinsic :: iso_fortran_env
  use, intrinsic :: ieee_arithmetic
  use ranktide
  implicit none
  type :: cell
    real(real32) :: density
    integer(int64) :: tag
  end type
  type(ranktide_stream) :: out
  type(cell) :: cells(3) = [cell(1.5, 7), cell(2.5, 8), cell(3.5, 9)]
  real(real64) :: a(0:39, 0:49, 0:2)
  character(20) :: padded = "padded", mode
  integer :: i, j, k, status

  do concurrent(i=0:39, j=0:49, k=0:2)
    a(i, j, k) = 10000*i + 100*j + k
  end do
  call get_command_argument(1, mode)
  call ranktide_open(out, "out  ")
  if (mode == "offset") call ranktide_add(out, "a", a, offset=[0, 0, 0])
  call ranktide_add(out, "a", a)
  call ranktide_add(out, "section", a(1:38:3, 49:0:-2, 1))
  associate (interior => a(1:38, 1:48, 0))
    call ranktide_add(out, "associated", interior)
  end associate
  call ranktide_add(out, "transposed", transpose(a(:, :, 0)))
  call ranktide_add(out, "no_columns", a(1:2, 0:-1, 0), offset=[0, 0], global_shape=[2, 0])
  call ranktide_add(out, "row", a(5, :, 2))
  call ranktide_add(out, "expression", real(2*a(:, :, 0), real32))
  call ranktide_add(out, "seven", reshape([(i, i=0, 47)], [2, 1, 3, 1, 2, 2, 2]))
  call ranktide_add(out, "nothing", a(1:0, :, 0))
  call ranktide_add(out, "component", cells%density)
  call ranktide_add(out, "mask", a(0:3, 0:2, 0) > 10150)
  call ranktide_add(out, "flag", .true.)
  call ranktide_add(out, "int8", int([-1, 2], int8))
  call ranktide_add(out, "int16", int(-300, int16))
  call ranktide_add(out, "int64", 2_int64**40)
  call ranktide_add(out, "complex64", (1.0, -2.0))
  call ranktide_add(out, "complex128", cmplx(a(0:1, 0:2, 0), 1, real64))
  call ranktide_add(out, padded, 0.25_real64)
  if (mode == "land") call ranktide_add(out, "land", ieee_value(1.0, ieee_quiet_nan))
  call ranktide_put(out)
  call ranktide_flush(out)
  print "(a, l1)", "active ", ranktide_active(out)
  call ranktide_close(out, status)
  print "(a, i0, 2a)", "status ", status, " ", ranktide_error()
end program
