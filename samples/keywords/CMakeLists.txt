# docs/cortex-m.md has the commands. MODELS is the folder with the libraries `frontend` and `words`.
cmake_minimum_required(VERSION 3.13)
project(keywords C)
include("${MODELS}/frontend.cmake")
include("${MODELS}/words.cmake")
add_executable(spot spot.c)
target_link_libraries(spot tosakit::frontend tosakit::words)
