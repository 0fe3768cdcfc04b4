site_name: refuse
site_description: A GPU kernel fuser in pure Python
use_directory_urls: false
theme:
  name: mkdocs
  color_mode: auto
  highlightjs: false # it would be fetched from another site
  navigation_depth: 2
extra_css: [site.css]
markdown_extensions: [md_in_html] # for the folded answers
hooks: [tools/source_pages.py]
validation:
  omitted_files: warn
  anchors: warn

nav:
  - Home: index.md
  - The book:
      - book/1-why-fuse.md
      - book/2-views.md
      - book/3-segmenting.md
      - book/4-pointwise.md
      - book/5-reductions.md
      - book/6-norms.md
      - book/7-gemm.md
      - book/8-launch.md
      - book/9-extending.md
      - book/10-sizes.md
      - book/11-chains.md
      - book/12-indices.md
      - book/13-mending.md
  - The manual:
      - api.md
      - operations.md
      - training.md
      - export.md
      - webgpu.md
      - pytorch.md
      - nvfuser.md
      - inspecting.md
      - numerics.md
      - limits.md
      - performance.md
      - emitters.md
      - format.md
      - glossary.md
      - code.md
