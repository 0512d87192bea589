# SPIN models of the protocol. They do not depend on the build, so sanitizer builds leave them out.
if(WEIGHTCAST_SANITIZE)
  return()
endif()

# model(NAME FAULT...)
function(model name)
  add_test(NAME model.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${CMAKE_C_COMPILER}
           ${CMAKE_CURRENT_SOURCE_DIR}/${name}.pml ${ARGN})
  set_tests_properties(model.${name} PROPERTIES LABELS model SKIP_RETURN_CODE 77)
endfunction()

model(claim NO_SECOND_LOOK PINS_BEFORE_HEAD HEAD_BEFORE_MARKS CLEAR_BEFORE_HEAD NO_RECLAIM)
model(partial TRUST_THE_DEAD KEEP_THE_LABEL STAMP_AFTER_HEAD)
model(lifetime NO_PROBE NO_LINK_CHECK UPGRADE_WITHOUT_UNLOCK)
model(soft_pin SOFT_BEFORE_HARD UNPIN_FIRST CLEAR_AFTER_WRITE CHECK_BEFORE_END WAIT_FOR_RELAY)
