cmake_minimum_required(VERSION 3.18)
project(translate C)

set(MODEL_DIR "" CACHE PATH "The directory that i2i-export native wrote")
find_library(MODEL NAMES libmodel.a PATHS "${MODEL_DIR}" NO_DEFAULT_PATH REQUIRED)
find_package(Threads REQUIRED)

foreach(program translate filter_nv12)
    add_executable(${program} ${program}.c)
    target_include_directories(${program} PRIVATE "${MODEL_DIR}")
    target_link_libraries(${program} PRIVATE "${MODEL}" Threads::Threads ${CMAKE_DL_LIBS} m)
endforeach()
