set(web page.html page.css format.js series.js labels.js chart.js panels.js confusion.js page.js)
list(TRANSFORM web PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/web/)
add_custom_command(OUTPUT assets.cpp DEPENDS embed.cmake ${web} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DWEB=${CMAKE_CURRENT_SOURCE_DIR}/web -DOUTPUT=assets.cpp -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake)

dstrain_library(report USES dstrain_monitor)
target_sources(dstrain_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/assets.cpp)
