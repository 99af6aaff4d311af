name: Prepare Linux
description: Install uv, clang for the strict compile and OpenCV's libraries, and make room for torch's CUDA builds.

runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@v7
      with:
        enable-cache: false
    - shell: bash
      run: |
        sudo rm -rf /usr/local/lib/android /usr/share/dotnet
        sudo apt-get update -qq
        sudo apt-get install -y -qq clang libgl1 libglib2.0-0
