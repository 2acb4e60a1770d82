# Obtains pinned third-party sources, once per user: build trees share one download folder.

if(DEFINED ENV{XDG_CACHE_HOME})
  set(default_downloads $ENV{XDG_CACHE_HOME}/forefetch)
elseif(IS_DIRECTORY "$ENV{HOME}")
  set(default_downloads $ENV{HOME}/.cache/forefetch)
else()
  set(default_downloads ${PROJECT_BINARY_DIR}/downloads)
endif()
set(FOREFETCH_DOWNLOADS ${default_downloads} CACHE PATH "Where third-party sources are kept")

# Sets `result` to the file in `folder` whose SHA-256 is among the other arguments, or to nothing.
function(_forefetch_find_by_hash result folder)
  set(${result} "" PARENT_SCOPE)
  file(GLOB candidates ${folder}/*.tar.*)
  foreach(candidate IN LISTS candidates)
    file(SHA256 ${candidate} actual)
    if(actual IN_LIST ARGN)
      set(${result} ${candidate} PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Sets `result` to the unpacked sources of PACKAGE, with our PATCH applied. The archive is the first
# with the right hash of: one left in the download folder, the distribution's (PACKAGE_SHA256) and
# the one at URL (URL_SHA256). The distribution's own patches are never used, so all give one code.
function(forefetch_obtain result)
  cmake_parse_arguments(PARSE_ARGV 1 arg ""
    "PACKAGE;VERSION;PACKAGE_SHA256;URL;URL_SHA256;PATCH" "")
  set(destination ${FOREFETCH_DOWNLOADS}/${arg_PACKAGE}-${arg_VERSION})
  if(arg_PATCH)
    # A tree that was unpacked with another patch, or none, has another name.
    file(SHA256 ${arg_PATCH} patch_hash)
    string(SUBSTRING ${patch_hash} 0 8 patch_hash)
    string(APPEND destination -${patch_hash})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${arg_PATCH})
  endif()
  set(${result} ${destination} PARENT_SCOPE)
  file(LOCK ${FOREFETCH_DOWNLOADS} DIRECTORY GUARD FUNCTION)
  if(EXISTS ${destination})
    return()
  endif()

  message(STATUS "Fetching ${arg_PACKAGE} ${arg_VERSION}")
  set(work ${destination}.partial)
  set(hashes ${arg_PACKAGE_SHA256} ${arg_URL_SHA256})
  file(REMOVE_RECURSE ${work})
  file(MAKE_DIRECTORY ${work})
  _forefetch_find_by_hash(archive ${FOREFETCH_DOWNLOADS} ${hashes})
  if(NOT archive)
    execute_process(
      COMMAND sh ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../scripts/apt-source
              ${arg_PACKAGE} ${FOREFETCH_DOWNLOADS}/apt
      WORKING_DIRECTORY ${work} OUTPUT_VARIABLE apt_log ERROR_VARIABLE apt_log)
    _forefetch_find_by_hash(archive ${work} ${hashes})
  endif()
  if(NOT archive)
    file(DOWNLOAD ${arg_URL} ${work}/upstream.tar.gz STATUS status INACTIVITY_TIMEOUT 30)
    _forefetch_find_by_hash(archive ${work} ${hashes})
  endif()
  if(NOT archive)
    message(FATAL_ERROR "Cannot obtain ${arg_PACKAGE} ${arg_VERSION} with the expected hash, from "
      "apt or from ${arg_URL} (${status}). Put that archive in ${FOREFETCH_DOWNLOADS} and try "
      "again.\n${apt_log}")
  endif()

  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${work}/unpacked)
  file(GLOB tree ${work}/unpacked/*)
  if(arg_PATCH)
    execute_process(COMMAND patch --silent --force --fuzz=0 -p1 -i ${arg_PATCH}
                    WORKING_DIRECTORY ${tree} COMMAND_ERROR_IS_FATAL ANY)
  endif()
  file(RENAME ${tree} ${destination})
  file(REMOVE_RECURSE ${work})
endfunction()
