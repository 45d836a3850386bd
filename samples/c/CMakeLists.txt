# cmake -S samples/c -B build/classify -DMODEL=$PWD/digits && cmake --build build/classify
cmake_minimum_required(VERSION 3.13)
project(classify C)
include("${MODEL}/digits.cmake")
add_executable(classify classify.c)
target_link_libraries(classify tosakit::digits)
