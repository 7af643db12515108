; The structures of the simulated GPU. build.py puts this file in front of the others. Code refers to a field by its
; number, which the comments give.

; A Launch describes one kernel launch. farm/runtime/devices/simulator.py fills it in, and reads the fault back from it.
; Images in old artifacts read it too, so a new field must go at the end.
%Launch = type {
  [3 x i64],  ; 0: the grid's size
  [3 x i64],  ; 1: a block's size, of at most 1024 threads
  [3 x i64],  ; 2: the block that is running
  i64,        ; 3: lanes in a warp, which is a power of two up to 64
  ptr,        ; 4: a pointer to each of the kernel's arguments
  ptr,        ; 5: shared memory
  ptr,        ; 6: the start and the end of each buffer
  i64,        ; 7: the number of buffers
  ptr,        ; 8: memory for the Threads of an image in an old artifact
  %Fault,     ; 9: the first fault
  i64         ; 10: bytes of shared memory
}

; A Fault is an error that the simulator found in a kernel. Its kind is one of: 1 out of bounds, 2 misaligned, 3 data
; race, 4 read of unwritten shared memory, 5 stale read through the read-only cache, 6 divergent barrier, 7 divergent
; shuffle or warp-wide operation, 8 trap, 9 out of memory, 10 a broken rule, with a string that describes it in field 5.
%Fault = type {
  i64,        ; 0: its kind, or 0 if there is none
  i64,        ; 1: the address
  i64,        ; 2: the size of the access
  i64,        ; 3: the thread
  [3 x i64],  ; 4: its block
  i64         ; 5: the other thread involved; -1 if it is not known, or -2 if it is in another block. In a race,
              ;    -3 is an asynchronous copy in flight, and in a divergence it marks a warp-wide operation
}

; A Run is the simulator's own state during one launch. It starts with the Launch, so one pointer serves as either.
%Run = type {
  %Launch,     ; 0
  i64,         ; 1: the logical clock, which advances when a block starts and when waiting threads are released
  i64,         ; 2: the clock when this block started
  i64,         ; 3: the clock when this block last passed a barrier
  i64,         ; 4: bytes of shadow memory in use
  %Memory,     ; 5: shared memory
  ptr,         ; 6: a Memory for each buffer
  [64 x ptr],  ; 7: the Memory that each pointer argument points into, once it has been looked up
  [64 x i32],  ; 8: the word that each lane offered in the latest exchange
  i64,         ; 9: the lanes that took part in it
  ptr          ; 10: the running block's Extension, or null
}

; An Extension adds to the checks of one block, whose warps have 32 lanes. The kernel makes it. See extension.ll.
%Extension = type {
  ptr,               ; 0: is called before each access to shared memory, with the Thread, address, size and kind
  ptr,               ; 1: is called with a Thread when the block ends, and removes the Extension
  [32 x [64 x i64]]  ; 2: for each warp, the clock before which each other warp's accesses are ordered before its own
}

; A Memory is one range of valid addresses: a buffer, or the block's shared memory.
%Memory = type {
  i64,  ; 0: its first address, as the kernel sees it
  i64,  ; 1: its size
  i64,  ; 2: its first address in this process
  ptr   ; 3: a pointer to the shadow of each 4 KiB page, once anything has been accessed
}

; A Thread is one GPU thread of the running block. It is a coroutine, which suspends at each barrier and shuffle.
%Thread = type {
  ptr,        ; 0: the Run
  [3 x i64],  ; 1: its position in the block
  i64,        ; 2: its number in the block
  i64,        ; 3: what it waits for: 0 nothing, having ended; 1 its block; 2 an exchange; 3 its warp; 4 a warp-wide op;
              ;    -1 a change in the word at the address in field 5, from the value in field 6
  i64,        ; 4: the site at which it waits, counting from 1 in the order of the code; 0 if it does not
  i64,        ; 5: the lanes that it waits for; 0 for whichever come to the same place
  i32,        ; 6: the word that it offers them
  ptr,        ; 7: its coroutine frame
  i64,        ; 8: the clock when it last passed a barrier of its warp
  ptr,        ; 9: the function of the warp-wide operation that it waits for
  i64,        ; 10: that function's argument
  [256 x i8], ; 11: its registers, which hold its operands for that operation, and then its results
  ptr,        ; 12: the list of its asynchronous copies that are in flight
  i64         ; 13: the groups of copies that it has committed
}
