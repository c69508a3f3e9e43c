# Puts the notices of the third-party code in the library among the wheel's licences.
set(notices "${CMAKE_CURRENT_BINARY_DIR}/THIRD_PARTY_NOTICES.txt")
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/notices.py" "${NB_DIR}"
          "${XLA_INCLUDE_DIR}" "${notices}"
  COMMAND_ERROR_IS_FATAL ANY)
install(FILES "${notices}" DESTINATION "${SKBUILD_METADATA_DIR}/licenses")
